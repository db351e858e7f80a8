"""`model.json`: everything that prediction needs beside the weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from mtlspeech.corpora.corpus import Corpus, Utterance
from mtlspeech.errors import InputError
from mtlspeech.features.base import Frontend, StoredFrontend
from mtlspeech.registry import ComponentSpec
from mtlspeech.tasks.base import DEFAULT_TYPE, TaskType, get_task_type
from mtlspeech.utils.storage import read_json, read_record

MODEL_DIRECTORY, CARD_FILE = "model", "model.json"
Context = Annotated[int, Field(ge=0, le=50)]
Width = Annotated[int, Field(ge=1, le=65_536)]


class Card(BaseModel, extra="forbid", allow_inf_nan=False):
    """A part of `model.json`."""


class CorpusCard(Card):
    name: str
    licence: str
    synthetic: bool
    train_speakers: list[str]
    validation_speakers: list[str]


def build_corpus_cards(
    corpus: Corpus, train: Sequence[Utterance], validation: Sequence[Utterance]
) -> list[CorpusCard]:
    return [
        CorpusCard(
            name=name,
            licence=licence,
            synthetic=name in corpus.synthetic_names,
            train_speakers=sorted({u.speaker for u in train if u.corpus == name}),
            validation_speakers=sorted({u.speaker for u in validation if u.corpus == name}),
        )
        for name, licence in corpus.licences.items()
    ]


class Normalisation(Card):
    mean: list[float]
    deviation: list[PositiveFloat]


class TaskCard(Card):
    """Stored as one flat object, with the fields of `task_type` beside the others."""

    task_type: TaskType = Field(exclude=True)
    dropout: float = Field(ge=0, lt=1)
    feature: StoredFrontend
    normalisation: Normalisation
    corpora: list[CorpusCard]

    @model_validator(mode="before")
    @classmethod
    def _build_task_type(cls, values: Any) -> Any:
        if not isinstance(values, dict) or isinstance(values.get("task_type"), TaskType):
            return values
        type_class = get_task_type(values.get("type", DEFAULT_TYPE), values.get("level", ""))
        fields = {key: value for key, value in values.items() if key in cls.model_fields}
        return fields | {"task_type": type_class.model_validate(values)}

    @model_validator(mode="after")
    def _check_normalisation(self) -> Self:
        if {len(values) for _, values in self.normalisation} != {self.feature.frame_size}:
            raise ValueError(f"normalisation should have {self.feature.frame_size} values")
        return self

    @model_serializer(mode="wrap")
    def _flatten_task_type(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        task_type = self.task_type
        name = {} if task_type.name == DEFAULT_TYPE else {"type": task_type.name}
        return {**name, "level": task_type.level, **task_type.model_dump(), **serialize(self)}


class NetworkCard(Card):
    kind: str = "dense"
    channels: list[Width] = []
    """Of the convolutions over time and frequency."""
    hidden: list[Width] = Field(min_length=1)
    head_hidden: list[Width]
    tasks: list[str] = Field(min_length=1)
    custom_trunk: ComponentSpec | None = Field(default=None, exclude_if=lambda spec: not spec)
    """The only field that names code. It is imported only with `trust_code`."""

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        from mtlspeech.models.trunks.base import get_trunk_class  # help imports no torch

        get_trunk_class(kind)
        return kind


class StoredCard(Card):
    """The fields of every kind of model."""

    format: Literal[1, 2] = 1
    sample_rate: Literal[16_000] = 16_000
    weights_sha256: str = ""


class ModelCard(StoredCard):
    context: Context = 0
    """The number of frames spliced on each side."""
    networks: list[NetworkCard] = Field(min_length=1)
    tasks: dict[str, TaskCard]
    earlier_corpora: list[CorpusCard] = []
    """The corpora of the models that this one was initialized from."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        network_tasks = [task for network in self.networks for task in network.tasks]
        if sorted(network_tasks) != sorted(self.tasks):
            raise ValueError(f"networks have the tasks {network_tasks}; expected {[*self.tasks]}")
        if any(task.feature != self.frontend for task in self.tasks.values()):
            raise ValueError("the tasks should have one feature")
        return self

    @model_validator(mode="after")
    def _select_format(self) -> Self:
        """Format 2 adds `custom_trunk` and a task's `type`. Other models stay format 1."""
        if self.custom_trunks or any(t.name != DEFAULT_TYPE for t in self.task_types.values()):
            self.format = 2
        return self

    @property
    def frontend(self) -> Frontend:
        return next(iter(self.tasks.values())).feature

    @property
    def task_types(self) -> dict[str, TaskType]:
        return {name: task.task_type for name, task in self.tasks.items()}

    @property
    def custom_trunks(self) -> list[ComponentSpec]:
        return [network.custom_trunk for network in self.networks if network.custom_trunk]

    @property
    def corpora(self) -> list[CorpusCard]:
        """Every corpus that the weights were trained or validated on."""
        task_corpora = [corpus for task in self.tasks.values() for corpus in task.corpora]
        return task_corpora + self.earlier_corpora

    @property
    def synthetic(self) -> bool:
        return any(corpus.synthetic for corpus in self.corpora)


Stored = TypeVar("Stored", bound=StoredCard)


def find_model_directory(run_directory: Path) -> Path:
    """Accept a run directory, or a model directory wherever it was moved to."""
    for directory in (run_directory / MODEL_DIRECTORY, run_directory):
        if (directory / CARD_FILE).exists():
            return directory
    if cards := sorted(run_directory.glob(f"*/{MODEL_DIRECTORY}/{CARD_FILE}")):
        raise InputError(
            f"{run_directory}: contains several runs; choose one, such as {cards[0].parents[1]}"
        )
    if not run_directory.exists():
        raise InputError(f"{run_directory}: no such directory")
    raise InputError(f"{run_directory}: contains no trained model ({MODEL_DIRECTORY}/{CARD_FILE})")


def read_model_kind(run_directory: Path) -> str:
    """Return the card's `kind`, which is empty for a model that `train` made."""
    values = read_json(find_model_directory(run_directory) / CARD_FILE)
    return str(values.get("kind", "")) if isinstance(values, dict) else ""


def read_card(run_directory: Path, schema: type[Stored]) -> Stored:
    if "kind" not in schema.model_fields and (kind := read_model_kind(run_directory)):
        raise InputError(
            f"{run_directory}: contains a {kind.removesuffix('s')} model; expected one from `train`"
        )
    return read_record(find_model_directory(run_directory) / CARD_FILE, schema)
