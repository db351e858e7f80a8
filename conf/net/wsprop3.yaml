# sprop3 with dropout in phoneme steps only.
name: wsprop3
shared: true
without_dropout: [emotion]
