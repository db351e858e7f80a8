# sprop4 with dropout in phoneme steps only.
name: wsprop4
shared: true
head_layers: 1
without_dropout: [emotion]
