# Layers of a frozen wav2vec 2.0, HuBERT or WavLM encoder. Needs the `pretrained` extra.
name: wav2vec2
model: facebook/wav2vec2-base-960h  # a name on Hugging Face, or a directory
revision: null  # null: the latest, which the run records
layers: null  # null: those at a quarter and two thirds of the depth
