# Layers of a frozen Whisper encoder. Needs the `pretrained` extra.
name: whisper
model: openai/whisper-small  # a name on Hugging Face, or a directory
revision: null  # null: the latest, which the run records
layers: null  # null: those at a half and three quarters of the depth
