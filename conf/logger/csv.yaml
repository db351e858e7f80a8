# Writes RUN/csv/version_0/metrics.csv and hparams.yaml.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
