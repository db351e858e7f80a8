corpus: ravdess
root: null
classes: [angry, happy, neutral, sad]  # or all
