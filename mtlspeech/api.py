"""Training and evaluation from Python. `mtlspeech train` runs its jobs through the same code."""

import gc
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from mtlspeech.cli.compose import list_ineffective_overrides, read_config
from mtlspeech.cli.job import Job
from mtlspeech.cli.mapping import build_job
from mtlspeech.config import TrainConfig
from mtlspeech.corpora.readers.rows import build_rows_reader
from mtlspeech.errors import InputError
from mtlspeech.models.card import ModelCard, read_card
from mtlspeech.reporting.corpus import format_task_summary
from mtlspeech.runs.results import RESULTS, Results, TaskResult
from mtlspeech.training.preparation import prepare_tasks
from mtlspeech.utils.runtime import freeze_gc_once
from mtlspeech.utils.storage import read_record

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import Logger


def train_model(
    config: TrainConfig | Mapping[str, Any],
    output_directory: str | os.PathLike[str],
    *,
    data: Mapping[str, Any] | None = None,
    loggers: Iterable["Logger"] = (),
    callbacks: Iterable["Callback"] = (),
) -> Results:
    """Train and test one model in `output_directory`, and return its results.

    A finished run there with equal settings and data is returned, and a stopped one is resumed.

    Args:
        config: The keys of `mtlspeech train`, dotted or nested, or a `TrainConfig`.
        output_directory: The run directory, which `Recognizer.load` and `report` read.
        data: By task name, rows that replace the task's corpus or define a new task: mappings
            with a manifest's columns, a DataFrame or a Hugging Face dataset.
        loggers: Lightning loggers, in addition to TensorBoard and those of `config`.
        callbacks: Lightning callbacks, in addition to the built-in ones and those of `config`.

    Raises:
        InputError: A setting or the data is invalid, or the directory holds a different run.
    """
    if data is not None and not isinstance(data, Mapping):
        raise InputError(f"data: has type {type(data).__name__}; expected {{TASK: rows}}")
    if (run_directory := Path(output_directory).expanduser()).is_file():
        raise InputError(f"output_directory={output_directory}: is a file")
    loggers = _list_instances("loggers", loggers, "lightning.pytorch.loggers.Logger")
    callbacks = _list_instances("callbacks", callbacks, "lightning.pytorch.Callback")
    job = build_job(config, run_directory, list(data or {}))
    run_training_job(job, data=data, loggers=loggers, callbacks=callbacks)
    gc.collect()  # a Trainer's reference cycles hold its features and graphs, perhaps on a GPU
    return read_record(job.run_directory / RESULTS, Results)


def _list_instances(name: str, values: object, base: str) -> list[Any]:
    """Return an iterable of instances of `base`, or one instance, as a list."""
    instances = list(values) if isinstance(values, Iterable) else [values]
    for instance in instances:
        if not isinstance(instance, resolve_name(base)):  # a finished run needs no Lightning
            raise InputError(f"{name}={instance!r}: expected an instance of {base}")
    return instances


def evaluate_model(
    run: str | os.PathLike[str],
    task: str,
    rows: Iterable[Any],
    *,
    skip_faulty: bool = False,
    device: str = "auto",
    trust_code: bool = False,
    **settings: Any,
) -> TaskResult:
    """Score one task of a trained model on `rows`, and return the entry of `evaluate --json`.

    Speakers that the model was trained on are left out, and the result counts them.

    Args:
        run: A run directory, or its `model` directory.
        task: The name of one of the model's tasks.
        rows: Mappings with a manifest's columns, a DataFrame or a Hugging Face dataset.
        skip_faulty: Leave out faulty rows instead of raising an error.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        trust_code: Allow importing the class of a custom trunk, which the model names.
        settings: Those of the `csv` reader, such as `columns={"label": "mood"}` or `labels`.
    """
    from mtlspeech.inference.evaluation import evaluate_corpus  # help imports no torch

    if not isinstance(run, str | os.PathLike):
        raise InputError(f"run: has type {type(run).__name__}; expected a run directory")
    with TemporaryDirectory() as audio_directory:
        corpus = build_rows_reader(rows, settings, "rows", Path(audio_directory)).read(skip_faulty)
        return evaluate_corpus(run, task, corpus, skip_faulty, device, trust_code).result


def run_training_job(
    job: Job,
    *,
    data: Mapping[str, Any] | None = None,
    loggers: Sequence["Logger"] = (),
    callbacks: Sequence["Callback"] = (),
    is_command: bool = False,
) -> None:
    """Validate the job's config, prepare its tasks, and train unless the run is finished.

    `is_command` says that the process is ours, and not a user's program.
    """
    config, values = read_config(job.config, job.overrides, data)
    job.is_global_zero = config.trainer.is_global_zero
    for message in list_ineffective_overrides(values, job.overrides):
        if is_command:
            job.warn_once(message)
        else:
            warnings.warn(message, stacklevel=3)
    if config.demo:
        job.print_once(_format_demo_notice(config), style="yellow")
    tasks = prepare_tasks(config, job.corpus_cache)
    for task in tasks:
        job.print_once(format_task_summary(task))

    def train_tasks(run_directory: Path) -> None:
        from mtlspeech.training.run import train_and_test  # Lightning takes seconds to import

        if is_command:
            freeze_gc_once()
        train_and_test(tasks, config, run_directory, loggers=loggers, callbacks=callbacks)

    init_checksum = read_card(config.init, ModelCard).weights_sha256 if config.init else None
    corpus_digests = {task.name: task.compute_digest() for task in tasks}
    job.execute_once(values, corpus_digests, train_tasks, init=init_checksum)


def _format_demo_notice(config: TrainConfig) -> str:
    batch_sizes = " and ".join(str(task.batch_size) for task in config.tasks.values())
    return (
        "Training on synthetic demo speech, since no corpus root was given "
        f"(layers {config.net.hidden}, batches of {batch_sizes}, "
        f"at most {config.trainer.max_epochs} epochs)."
    )
