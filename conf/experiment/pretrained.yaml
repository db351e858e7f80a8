# @package _global_
# The most accurate recipe: a small shared network on a frozen Whisper encoder.
defaults:
  - override /net: conv
  - override /feat: whisper

net:
  hidden: [192, 192, 192, 192, 192]
augment:
  speed: 0.3
  jitter: 1
phoneme:
  batch_size: 1600
  weight: 2
emotion:
  window_ms: 45  # each frame then lies midway between two of the encoder's
  batch_size: 1024
  class_weights: balanced

dropout: 0.1
schedule: sum
optimizer: muon
learning_rate: 0.005
learning_rate_falls: true
weight_decay: 0.4
weight_averaging: 0.98
label_smoothing: 0.1
min_epoch_batches: 50
patience: 1000  # no early stopping, so that the learning rate decays to zero
trainer:
  max_epochs: 10
  precision: auto
