# @package hydra
job:
  name: train
  chdir: false
run:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_name:}
sweep:
  dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
  subdir: ${run_name:}
callbacks:
  output_directory:
    _target_: mtlspeech.cli.sweep.OutputDirectory
output_subdir: null  # the run writes config.yaml itself, with the resolved values

# The terminal gets progress bars and a table; the log goes to the run directory.
hydra_logging:
  root:
    level: WARNING
job_logging:
  handlers:
    file:
      delay: true
      encoding: utf-8
      errors: backslashreplace
  root:
    handlers: [file]

help:
  template: |
    Train one network for several speech tasks, and test it.

    usage: mtlspeech train [-m] [KEY=VALUE ...]

      mtlspeech train                                 one run on synthetic demo speech
      mtlspeech train -m net=sref3,sprop3 fold=0,1    a sweep: one run for each combination
      mtlspeech train experiment=table2               the paper's whole table
      mtlspeech train phoneme.root=/data/TIMIT emotion.root=/data/IEMOCAP
      mtlspeech train phoneme.root=timit-sample emotion=cremad emotion.root=crema-d

    Each run gets a directory under outputs/. For its curves: tensorboard --logdir outputs

    Choices:

    ${choices:net,feat,phoneme,emotion,experiment,logger}

    Settings, such as dropout=0.3 or trainer.max_epochs=20:

    $CONFIG
