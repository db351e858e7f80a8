"""A run's `results.json`, `outcome.json` and `curves.csv`, from any release."""

import csv
import json
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, model_validator

from mtlspeech.corpora.corpus import FAULTY, Corpus, Level
from mtlspeech.errors import InputError
from mtlspeech.tasks.base import DEFAULT_TYPE, TaskType, get_task_type
from mtlspeech.utils.csv_files import save_rows
from mtlspeech.utils.storage import open_atomic_text, save_record

if TYPE_CHECKING:
    import torch

RESULTS, OUTCOME, CURVES = "results.json", "outcome.json", "curves.csv"
VOWEL_TASK = "vowel"
COSINE = "gradient_cosine"
Scores = dict[str, Any]
"""By metric; rates are fractions of one. A vowel run's `by_group` has each group's accuracy."""
Curves = dict[str, dict[int, float]]
"""By names such as `emotion/train_loss`, then by epoch, counted from one."""


class TaskResult(BaseModel):
    corpus: str
    protocol: str
    metric: str
    """The main score, which early stopping monitored."""
    epochs: int = 0
    best_epoch: int = 0
    """Counted from one. Both sets of scores come from this epoch's weights."""
    validation: Scores = {}
    test: Scores
    per_convention: str | None
    utterances: dict[str, int]
    partial: bool
    """Whether the corpus has fewer utterances than its published size."""
    skipped: int
    """The number of faulty files or rows, which `left_out` includes."""
    left_out: dict[str, int]
    untrained_classes: tuple[str, ...]
    design: dict[str, Any] | None = None
    """A vowel model's settings, including those that were selected from lists."""
    type: str = DEFAULT_TYPE
    level: Level | None = None
    """If absent, it is `frame` exactly when there is a `per_convention`."""

    @classmethod
    def from_corpus(cls, corpus: Corpus, task_type: TaskType, **fields: Any) -> Self:
        """Fill in the fields that the corpus and the task type determine."""
        return cls(
            corpus=corpus.name,
            per_convention=task_type.convention,
            partial=corpus.partial,
            skipped=corpus.left_out[FAULTY],
            left_out=corpus.left_out,
            type=task_type.name,
            level=task_type.level,
            **fields,
        )

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        get_result_type(self)
        return self


def get_result_type(result: TaskResult) -> type[TaskType]:
    level = result.level or ("frame" if result.per_convention else "utterance")
    return get_task_type(result.type, level)


class Init(BaseModel):
    """The trained model that a run started from."""

    weights_sha256: str
    heads_kept: list[str]


class Results(BaseModel):
    format: Literal[1] = 1
    net: str
    shared: bool
    feat: str
    dropout: float
    seed: int
    fold: int
    synthetic: bool
    hidden: list[int]
    init: Init | None
    tasks: dict[str, TaskResult]
    machine: dict[str, str | int]
    """The device, thread count and versions, which a repeat needs to give equal weights."""

    def save(self, run_directory: Path) -> None:
        save_record(run_directory / RESULTS, self)


def describe_machine(device: "torch.device") -> dict[str, str | int]:
    """Return the value of `Results.machine`."""
    import torch

    from mtlspeech.kernels import get_processor_name

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else get_processor_name()
    return {
        "device": f"{device.type}: {name}",
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("mtlspeech", "torch", "lightning")},
    }


class Outcome(BaseModel):
    format: Literal[1] = 1
    sweep: str
    """A random token for each command, by which it recognizes its jobs."""
    number: int
    flags: list[str]
    overrides: list[str]
    error: str | None = None

    def save(self, run_directory: Path) -> None:
        with open_atomic_text(run_directory / OUTCOME) as file:
            # pydantic's serializer rejects a path that is not UTF-8.
            file.write(json.dumps(self.model_dump(), indent=2) + "\n")


def save_curves(run_directory: Path, curves: Curves) -> None:
    rows = ((name, *point) for name, points in curves.items() for point in points.items())
    save_rows(run_directory / CURVES, ("curve", "epoch", "value"), rows)


def read_curves(run_directory: Path) -> Curves:
    """Return the curves, or none for a run without the file, such as a vowel run."""
    curves: Curves = {}
    if (path := run_directory / CURVES).exists():
        try:
            for name, epoch, value in list(csv.reader(path.read_text("utf-8").splitlines()))[1:]:
                curves.setdefault(name, {})[int(epoch)] = float(value)
        except ValueError as error:
            raise InputError(f"{path}: damaged; expected rows of curve,epoch,value") from error
    return curves
