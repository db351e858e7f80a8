"""`TaskType`: everything that depends on the kind of label.

This package imports torch only inside functions, because `report` uses its metrics.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from numpy.typing import NDArray
from pydantic import BaseModel

from mtlspeech.corpora.corpus import Corpus, Level, Seconds, Utterance
from mtlspeech.errors import InputError
from mtlspeech.features.frames import IGNORE_INDEX, Resolution
from mtlspeech.registry import find_components
from mtlspeech.scoring.metrics import Metric, Statistics
from mtlspeech.tasks.predictions import Prediction

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_TYPE = "classification"
MAIN_TABLE = ""
SamplingUnit = Literal["frame", "chunk", "utterance"]
Array = NDArray[Any]
Tables = dict[str, dict[str, Any]]
"""The columns of a split's prediction files, by table name and column name."""
RowCounter = Callable[..., Counter[tuple[Any, ...]]]
"""`count_rows(table, *columns)` counts a table's distinct rows. A stored table has only text."""


class TaskOptions(NamedTuple):
    """The training settings that a task type may use."""

    name: str
    resolution: Resolution
    sampling_unit: SamplingUnit
    class_weights: str
    label_smoothing: float


class Reference(NamedTuple):
    """An utterance with its targets. `id` and `speaker` are unique across pooled corpora."""

    utterance: Utterance
    id: str
    speaker: str
    frame_count: int
    targets: Array

    @property
    def has_targets(self) -> bool:
        return bool((self.targets != IGNORE_INDEX).any())


class Examples(NamedTuple):
    """The rows that a loss is computed on: frames, or utterances."""

    logits: Tensor
    """`[examples, outputs]`"""
    targets: Tensor
    """`[examples, ...]`"""
    mask: Tensor
    """`[examples]`, false for a row without a target. A GPU step cannot drop such rows."""


class Loss(NamedTuple):
    objective: Tensor
    curves: dict[str, Tensor]
    """Batch means for the learning curves. `loss` is the objective without weights or smoothing."""


Criterion = Callable[[Examples], Loss]


class RecordingLogits(NamedTuple):
    """One head's output on one recording."""

    duration: Seconds
    logits: Tensor
    """`[frames, outputs]`"""
    energies: Tensor
    """`[frames]`, from `Frontend.compute_energy`."""
    speech_energies: Tensor
    """In dB of full scale, at `SPEECH_RESOLUTION`."""


class ScoredOutputs(NamedTuple):
    tables: Tables
    statistics: Statistics
    scores: dict[str, float]


class TaskType(BaseModel, ABC, extra="ignore", allow_inf_nan=False):
    """A kind of label, with its loss, decision rule and metrics. `model.json` stores the fields.

    Validation, testing, `predict`, `evaluate` and `export` all go from logits through
    `compute_outputs`. A concrete subclass in this package is selected by `TASK.type`.
    """

    name: ClassVar[str]
    level: ClassVar[Level]
    """The level of the corpus's labels. It selects among types of one name."""
    default_metric: ClassVar[str]
    template_section: ClassVar[str]
    """The config section that supplies the settings which a new task of this type omits."""
    has_frame_targets: ClassVar[bool] = False
    sampling_units: ClassVar[tuple[SamplingUnit, ...]] = ("frame", "chunk", "utterance")
    annotation_columns: ClassVar[tuple[str, ...]] = ()
    """The keys of `Utterance.annotations` that it reads. They are part of a run's identity."""
    required_hop_ms: ClassVar[int | None] = None
    column_metrics: ClassVar[Mapping[str, Metric]] = {}
    """Metrics that `report` computes on each column of the statistics alone."""
    convention: ClassVar[str | None] = None
    """How the error rate is counted, for `results.json`."""

    resolution: Resolution
    silence_below: float = 0
    """A frame energy well below that of the pauses in the training recordings."""

    # Training

    @classmethod
    def check_corpus(cls, corpus: Corpus) -> None:
        """Raise `InputError` for labels that this type cannot use, before features are computed."""
        for column, utterance in product(cls.annotation_columns, corpus.utterances):
            if not utterance.annotations.get(column.lower()):
                raise InputError(
                    f"{corpus.location}: {utterance.id} has no value in the column {column!r}, "
                    f"which type={cls.name} needs"
                )

    @classmethod
    @abstractmethod
    def derive_fields(
        cls, corpus: Corpus, train: Sequence[Utterance], options: TaskOptions
    ) -> dict[str, Any]:
        """Return the subclass's fields, such as the classes, from the training utterances."""

    @classmethod
    def from_corpus(cls, corpus: Corpus, train: Sequence[Utterance], options: TaskOptions) -> Self:
        return cls(resolution=options.resolution, **cls.derive_fields(corpus, train, options))

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]:
        """A name for each logit."""

    @property
    def untrained_classes(self) -> tuple[str, ...]:
        """Classes that occur only in the validation or the test split."""
        return ()

    @abstractmethod
    def encode_targets(self, utterance: Utterance, frame_count: int) -> Array:
        """Return `[frames]` targets with `IGNORE_INDEX` in gaps, or an utterance's `[values]`."""

    @abstractmethod
    def select_examples(self, logits: Tensor, mask: Tensor, targets: Tensor) -> Examples:
        """Pair `[batch, time, outputs]` logits with targets. `mask` is false on padding."""

    @abstractmethod
    def build_criterion(self, train: Sequence[Reference], options: TaskOptions) -> Criterion:
        """Return the loss function, which must be picklable and must not synchronize a GPU."""

    def fit_decoder(
        self, train: Sequence[Reference], validation: Sequence[Reference], outputs: Sequence[Array]
    ) -> None:
        """Tune the decision rule after training, on the `outputs` of the validation split."""

    def get_tensors(self) -> dict[str, Array]:
        """Return the arrays to store with the weights. `load_tensors` receives them."""
        return {}

    def load_tensors(self, tensors: Mapping[str, Array]) -> None:
        """Restore the stored arrays; raise `ValueError` or `KeyError` if they do not fit."""

    # Prediction

    @abstractmethod
    def apply_activation(self, logits: Tensor) -> Tensor:
        """Map `[..., outputs]` logits to the output scale, such as probabilities."""

    @abstractmethod
    def compute_outputs(self, logits: Sequence[Tensor], energies: Sequence[Tensor]) -> list[Tensor]:
        """Map each clip's `[frames, outputs]` logits and `[frames]` energies to its output.

        ONNX export traces this with one clip of a symbolic length.
        """

    @abstractmethod
    def predict_recordings(
        self, recordings: Sequence[RecordingLogits], window: Seconds
    ) -> Sequence[Prediction]: ...

    @property
    def csv_columns(self) -> list[str]:
        """The columns that this type adds to `predict --format csv`."""
        return []

    # Scoring

    def match_corpus(self, corpus: Corpus) -> tuple[Corpus, tuple[str, ...]]:
        """Return what `evaluate` can score of another corpus, and the classes that it cannot."""
        return corpus, ()

    def list_caveats(self, corpus: Corpus) -> list[str]:
        """Return notes for the protocol of `evaluate` on a matched corpus."""
        return []

    @abstractmethod
    def tabulate_outputs(self, references: Sequence[Reference], outputs: Sequence[Array]) -> Tables:
        """Return the prediction tables. Each starts with the columns `utterance` and `speaker`."""

    @classmethod
    @abstractmethod
    def compute_statistics(cls, count_rows: RowCounter) -> Statistics:
        """Reduce the tables, in memory or stored, to sums for each speaker."""

    @classmethod
    @abstractmethod
    def get_metrics(cls, columns: Sequence[str] = ()) -> dict[str, Metric]:
        """Return the metrics by name, for statistics with those `columns`."""

    def compute_diagnostics(
        self, references: Sequence[Reference], outputs: Sequence[Array]
    ) -> dict[str, float]:
        """Return further scores for `results.json`, which have no confidence interval."""
        return {}

    def build_reference(self, corpus: Corpus, utterance: Utterance, frame_count: int) -> Reference:
        return Reference(
            utterance,
            corpus.qualify_name(utterance, utterance.id),
            corpus.qualify_name(utterance, utterance.speaker),
            frame_count,
            self.encode_targets(utterance, frame_count),
        )

    def score_outputs(
        self, references: Sequence[Reference], outputs: Sequence[Array], is_final: bool = True
    ) -> ScoredOutputs:
        """Score a split. Until `is_final`, the metrics that need a decoder are left out."""
        tables = self.tabulate_outputs(references, outputs)
        statistics = self.compute_statistics(build_row_counter(tables))
        scopes = ("epoch", "results") if is_final else ("epoch",)
        totals = statistics.sums.sum(axis=0)
        scores = {
            name: float(metric.compute(totals))
            for name, metric in self.get_metrics(statistics.columns).items()
            if metric.scope in scopes
        }
        return ScoredOutputs(tables, statistics, scores)


def build_row_counter(tables: Tables) -> RowCounter:
    def count_rows(table: str, *columns: str) -> Counter[tuple[Any, ...]]:
        if table not in tables:
            return Counter()
        return Counter(zip(*(tables[table][column] for column in columns), strict=True))

    return count_rows


def get_task_type(name: str, level: Level) -> type[TaskType]:
    """Return the class for `TASK.type` and a corpus's level, or raise `ValueError`."""
    task_types = find_components(TaskType)  # type: ignore[type-abstract]
    for task_type in task_types:
        if (task_type.name, task_type.level) == (name, level):
            return task_type
    choices = sorted(task_type.name for task_type in task_types if task_type.level == level)
    raise ValueError(f"should be {' or '.join(choices)} for a corpus with {level} labels")
