"""A job's Lightning loggers, and its final record in each: settings, test scores and figures."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lightning.pytorch.loggers import (
    CSVLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
)
from matplotlib.figure import Figure

from mtlspeech.config import TrainConfig
from mtlspeech.errors import InputError
from mtlspeech.registry import ComponentSpec
from mtlspeech.reporting.figures import suppress_glyph_warnings
from mtlspeech.runs.results import Results

TENSORBOARD_DIRECTORY = "tensorboard"


def build_loggers(specs: Mapping[str, ComponentSpec], run_directory: Path) -> list[Logger]:
    """Return the TensorBoard logger, and then those of `specs`."""
    tensorboard = TensorBoardLogger(
        run_directory, name="", version=TENSORBOARD_DIRECTORY, default_hp_metric=False
    )
    others = (_build_logger(name, spec, run_directory) for name, spec in specs.items())
    return [tensorboard, *others]


def _build_logger(name: str, spec: ComponentSpec, run_directory: Path) -> Logger:
    key = f"logger.{name}"
    logger_class = spec.import_class(key)
    if not (inspect.isclass(logger_class) and issubclass(logger_class, Logger)):
        raise InputError(f"{key}._target_={spec.target}: should be a Lightning Logger class")
    args = _get_default_arguments(logger_class, name, run_directory.absolute()) | spec.args
    spec = spec.model_copy(update={"args": args})
    if issubclass(logger_class, MLFlowLogger):
        return _build_mlflow_logger(key, spec, run_directory.absolute() / f"{name}.db")
    logger: Logger = spec.build_instance(key)
    return logger


def _build_mlflow_logger(key: str, spec: ComponentSpec, database_path: Path) -> Logger:
    """Start a run at MLflow's global tracking URI if one is set, or else in `database_path`."""
    import mlflow

    global_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    args = {"tracking_uri": global_uri or f"sqlite:///{quote(str(database_path))}"} | spec.args
    logger: MLFlowLogger = spec.model_copy(update={"args": args}).build_instance(key)
    try:
        _ = logger.run_id  # creates the run now, so that the processes of DDP share it
    finally:
        mlflow.set_tracking_uri(global_uri)  # Lightning has replaced it, for later jobs too
    return logger


def _get_default_arguments(
    logger_class: type[Logger], name: str, run_directory: Path
) -> dict[str, Any]:
    """Return the arguments that name the logger's run and put its files in `run_directory`."""
    if issubclass(logger_class, CSVLogger):
        return {"save_dir": str(run_directory), "name": name}
    if issubclass(logger_class, WandbLogger):
        # Without `create_new`, a sweep's later jobs would log to the first job's global run.
        return {"save_dir": str(run_directory), "name": run_directory.name, "reinit": "create_new"}
    if issubclass(logger_class, MLFlowLogger):
        return {"run_name": run_directory.name}
    if "save_dir" in inspect.signature(logger_class).parameters:
        return {"save_dir": str(run_directory / name)}
    return {}


def log_results(
    loggers: Sequence[Logger], config: TrainConfig, results: Results, figures: Mapping[str, Figure]
) -> None:
    """Log the hyperparameters and test scores, and finalize each logger.

    `figures` holds each task's confusion matrix, which only TensorBoard receives.
    """
    hyperparameters = _collect_hyperparameters(config, results)
    scores = {
        f"test/{name}_{metric}": value
        for name, task in results.tasks.items()
        for metric, value in task.test.items()
    }
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            for name, figure in figures.items():
                epoch = results.tasks[name].best_epoch
                with suppress_glyph_warnings():
                    logger.experiment.add_figure(f"{name}/confusion", figure, epoch, close=False)
            logger.log_hyperparams(hyperparameters, scores)
        else:
            logger.log_hyperparams(hyperparameters)
            logger.log_metrics(scores, step=0)
        logger.save()
        logger.finalize("success")
        if isinstance(logger, WandbLogger):
            _finish_wandb_run(logger)


def _collect_hyperparameters(config: TrainConfig, results: Results) -> dict[str, Any]:
    main_values = results.model_dump(
        include={"dropout", "feat", "fold", "net", "seed", "synthetic"}
    )
    other_values = config.model_dump(
        mode="json", exclude={"dropout", "fold", "seed", "tasks", "cache_dir", "init", "logger"}
    )
    for name, task in results.tasks.items():
        other_values[name] = config.tasks[name].model_dump(exclude={"sources"})
        other_values[name] |= {"corpus": task.corpus, "protocol": task.protocol}
    # TensorBoard's HParams tab first shows five keys in alphabetical order; `with` sorts last.
    return main_values | {"with": other_values}


def _finish_wandb_run(logger: WandbLogger) -> None:
    """Close the job's run, which `finalize` leaves open. The global run belongs to the user."""
    import wandb

    if logger.experiment is not wandb.run:
        logger.experiment.finish()
