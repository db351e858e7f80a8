tasks:
- emotion
dropout: 0.5
fold: 0
seed: 0
skip_faulty: false
init: null
allow_known_speakers: false
schedule: alternate
learning_rate: 0.001
adam_per_task: false
patience: 10
min_epoch_batches: 20
net:
  hidden:
  - 8
  head_layers: 0
  head_width: null
  without_dropout:
  - emotion
  context: 0
  name: wsprop3
  shared: true
feat:
  bands: 42
  window: hann
  log_floor: 1.0e-08
  delta_frames: 2
  name: mspec
trainer:
  max_epochs: 2
  min_epochs: null
  max_steps: null
  max_time: null
  accelerator: auto
  devices: 1
  num_nodes: null
  precision: null
  deterministic: null
  limit_train_batches: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: null
  profiler: null
cache_dir: null
emotion:
  corpus: iemocap
  root: IEMOCAP
  labels: null
  classes:
  - angry
  - happy
  - neutral
  - sad
  merge_excited: true
  improvised_only: false
  split: speaker
  window_ms: 100
  hop_ms: 40
  batch_size: 1024
  metric: unweighted_accuracy
  weight: 1.0
  class_weights: equal
  pool: {}
