# @package _global_
# The most accurate recipe that learns from your corpora alone.
defaults:
  - override /net: conv

feat:
  bands: 64
  delta_frames: 0
  log_floor: 1.0e-6
  relative_level: true
augment:
  speed: 0.25
  reorder: 0.25
  warp: 0.14
  gain_db: 24
  colour_db: 4
  noise_db: -45
  masked_bands: 8
phoneme:
  batch_size: 1600
emotion:
  window_ms: 64
  batch_size: 2048
  class_weights: balanced

dropout: 0.1
schedule: sum
optimizer: muon
learning_rate: 0.005
learning_rate_falls: true
weight_decay: 0.4
weight_averaging: 0.99
label_smoothing: 0.1
min_epoch_batches: 100
patience: 1000  # no early stopping, so that the learning rate decays to zero
trainer:
  max_epochs: 24
  precision: auto
