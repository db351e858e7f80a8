defaults:
  - _self_
  - net: wsprop3
  - feat: mspec
  - phoneme: timit
  - emotion: iemocap
  - logger: null
  - experiment: null
  - hydra_settings

tasks: [phoneme, emotion]  # which tasks train, in the order of their updates
dropout: 0.5
fold: 0
seed: 0
skip_faulty: false  # true leaves out faulty files, and the results count them
init: null  # a run whose weights initialize the model
allow_known_speakers: false  # true allows test speakers that init's model was trained on

schedule: alternate  # or sum; with the gradients extra, pcgrad, upgrad, mgda or aligned_mtl
optimizer: adam  # muon orthogonalizes the trunk's updates
learning_rate: 0.001
learning_rate_falls: false  # true: warm-up, constant, then decay to zero at trainer.max_epochs
weight_decay: 0
weight_averaging: 0  # EMA decay; 0.99 evaluates and saves a mean of about the last 100 steps
label_smoothing: 0
adam_per_task: false  # true gives each task its own Adam state for the shared layers
gradient_clip: null  # the maximum gradient norm
accumulate_batches: 1  # batches whose gradients make one update
cuda_graphs: false  # true replays training steps on a GPU; auto, wherever that is possible
patience: 10  # epochs without improvement before early stopping; null disables it
min_epoch_batches: 20

net:
  kind: dense
  hidden: [2000, 1000, 1000]  # the shared layers
  channels: [16, 32, 64]  # of net=conv on mspec: convolutions over time and frequency before them
  head_layers: 0  # hidden layers of each task's head
  head_width: null  # null: as wide as the last shared layer
  without_dropout: []
  context: 0  # frames spliced on each side
  _target_: null  # module.Class of a custom trunk
  args: {}  # its keyword arguments

feat:
  bands: 42
  window: hann
  log_floor: 1.0e-8  # about the rounding noise of 16-bit audio in one band
  delta_frames: 2  # 0: no deltas
  relative_level: false  # true normalizes each recording's gain first

augment:  # maximum amounts of the random transforms of net=conv's chunks
  speed: 0  # 0.2 is about a fifth faster or slower
  jitter: 0  # noise on every value, in standard deviations of that feature
  reorder: 0  # the fraction of a frame task's boundaries at which chunks are cut and shuffled
  share: 0.8  # the fraction of chunks that get the transforms below, which need feat=mspec
  warp: 0  # as speed, for frequency
  gain_db: 0  # quieter, or a quarter as much louder
  colour_db: 0  # a gain that varies with frequency
  noise_db: null  # relative to the loudest band, such as -40
  masked_bands: 0  # the width of each of two masks

phoneme:  # also the defaults of a new task with timed labels
  type: classification
  classes: all
  labels: null  # new names, such as {ao:aa,zh:sh}
  split: speaker  # or leave_one_speaker_out, or random
  window_ms: 25
  hop_ms: 10
  batch_size: 4096  # frames
  chunk_ms: 1000  # the length of net=conv's training chunks
  metric: accuracy
  weight: 1  # of its loss
  class_weights: equal  # balanced weights each class by its inverse frequency
  loss: null  # a custom loss: loss._target_=module.Class, loss.args.NAME=VALUE

emotion:  # also the defaults of a new task with utterance labels
  type: classification
  labels: null
  split: speaker
  window_ms: 100
  hop_ms: 40
  batch_size: 1024
  chunk_ms: 2560
  metric: unweighted_accuracy
  weight: 1
  class_weights: equal
  loss: null

trainer:  # arguments of Lightning's Trainer; null selects Lightning's default
  max_epochs: 500
  min_epochs: null
  max_steps: null
  max_time: null
  accelerator: auto
  devices: 1  # more than one selects DDP
  num_nodes: null
  precision: null  # auto: bfloat16 where the processor has it
  deterministic: null
  limit_train_batches: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: null
  profiler: null

callbacks: {}  # callbacks.NAME._target_=module.Class, callbacks.NAME.args.KEY=VALUE

demo:  # on the demo speech these replace the sizes above, unless you set those yourself
  net.hidden: [192, 192, 192]
  phoneme.batch_size: 1024
  emotion.batch_size: 256
  trainer.max_epochs: 60

cache_dir: ${oc.env:MTLSPEECH_CACHE,null}  # null: the user's cache directory
