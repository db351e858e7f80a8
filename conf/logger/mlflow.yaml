# MLflow, at MLFLOW_TRACKING_URI or else in RUN/mlflow.db. Needs the `mlflow` extra.
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  args:
    experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,mtlspeech}
