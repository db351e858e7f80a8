# Weights & Biases. Needs the `wandb` extra.
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  args:
    project: ${oc.env:WANDB_PROJECT,mtlspeech}
