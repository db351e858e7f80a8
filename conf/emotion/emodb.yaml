corpus: emodb
root: null
classes: [angry, happy, neutral, sad]  # or all
