# @package _global_
# The fastest recipe that beats the paper's networks: scratch, shorter and less regularized.
defaults:
  - scratch

augment:
  share: 0.5
  speed: 0.15
phoneme:
  batch_size: 800

dropout: 0.05
weight_averaging: 0.95
trainer:
  max_epochs: 6
