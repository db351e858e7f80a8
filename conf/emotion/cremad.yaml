corpus: cremad
root: null
classes: [angry, happy, neutral, sad]  # or all
