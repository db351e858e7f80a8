"""`TrainConfig` and its sections: a job's validated settings, with the defaults of `conf/`."""

import builtins
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import platformdirs
from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mtlspeech.corpora.readers.base import Reader
from mtlspeech.corpora.splits import SplitMethod
from mtlspeech.errors import InputError
from mtlspeech.features.base import Frontend, StoredFrontend, get_frontend_class
from mtlspeech.features.frames import Milliseconds, Resolution
from mtlspeech.models.card import Context, Width
from mtlspeech.registry import ComponentSpec
from mtlspeech.tasks.base import DEFAULT_TYPE, SamplingUnit, TaskType, get_task_type

if TYPE_CHECKING:
    from mtlspeech.models.trunks.base import Trunk

RANK_VARIABLES = ("RANK", "SLURM_PROCID", "NODE_RANK")
TORCHJD_METHODS = {
    "pcgrad": "PCGrad",
    "upgrad": "UPGrad",
    "mgda": "MGDA",
    "aligned_mtl": "AlignedMTL",
}
Seed = Annotated[int, Field(ge=0, lt=1 << 32)]


class Section(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """An immutable config section that rejects unknown keys."""


def _get_trunk_class(kind: str) -> type["Trunk"]:
    from mtlspeech.models.trunks.base import get_trunk_class  # help imports no torch

    return get_trunk_class(kind)


class NetConfig(Section, frozen=True):
    name: str = "wsprop3"
    shared: bool = True
    kind: str = "dense"
    """`custom` if `custom_trunk` is set."""
    hidden: list[Width] = Field(default=[2000, 1000, 1000], min_length=1)
    channels: list[Width] = Field(default=[16, 32, 64], max_length=8)
    head_layers: NonNegativeInt = 0
    head_width: Width | None = None
    without_dropout: list[str] = ["emotion"]
    context: Context = 0
    custom_trunk: ComponentSpec | None = None
    """From the keys `net._target_` and `net.args`."""

    @model_validator(mode="before")
    @classmethod
    def _select_custom_kind(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("custom_trunk"):
            return values | {"kind": "custom"}
        return values

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        _get_trunk_class(kind)
        return kind

    @field_validator("context")
    @classmethod
    def _check_context(cls, context: int, info: ValidationInfo) -> int:
        kind = info.data.get("kind", "dense")
        # A custom trunk can replace any preset's trunk, so there the key only warns.
        if context and kind != "custom" and "context" not in _get_trunk_class(kind).net_keys:
            raise ValueError(f"needs a dense network; a {kind} network has its own receptive field")
        return context

    @property
    def trunk_class(self) -> type["Trunk"]:
        return _get_trunk_class(self.kind)

    @property
    def head_hidden(self) -> list[int]:
        """The widths of each head's hidden layers."""
        return [self.head_width or self.hidden[-1]] * self.head_layers


class AugmentConfig(Section, frozen=True):
    """Augmentation amounts; `conf/train.yaml` describes each."""

    speed: float = Field(default=0, ge=0, le=1)
    jitter: float = Field(default=0, ge=0, le=10)
    reorder: float = Field(default=0, ge=0, le=1)
    share: float = Field(default=0.8, ge=0, le=1)
    warp: float = Field(default=0, ge=0, le=1)
    gain_db: float = Field(default=0, ge=0, le=60)
    colour_db: float = Field(default=0, ge=0, le=60)
    noise_db: Annotated[float, Field(le=0)] | None = None
    masked_bands: NonNegativeInt = 0

    @property
    def enabled_keys(self) -> list[str]:
        """The augmentations in use. The default value disables each."""
        return [key for key in self.model_dump(exclude_defaults=True) if key != "share"]

    @property
    def spectral(self) -> list[str]:
        """The augmentations in use that need a frequency axis."""
        return [key for key in self.enabled_keys if key not in ("speed", "jitter", "reorder")]


class Source(NamedTuple):
    """One of a task's corpora."""

    reader: Reader
    split: SplitMethod
    prefix: str
    """The prefix of its config keys, such as `emotion.pool.emodb.`, for error messages."""


def get_source_type(type_name: str, source: Source) -> type[TaskType]:
    """Return the class that `TASK.type` selects for the labels of `source`."""
    try:
        return get_task_type(type_name, source.reader.level)
    except ValueError as error:
        raise InputError(f"{source.prefix}type={type_name}: {error}") from error


class TaskConfig(Section, frozen=True):
    sources: list[Source]
    type: str = DEFAULT_TYPE
    window_ms: Milliseconds
    hop_ms: Milliseconds
    batch_size: int = Field(ge=1, le=1 << 20)
    """In frames."""
    chunk_ms: int = Field(ge=1, le=60_000)
    metric: str
    weight: PositiveFloat = 1
    class_weights: Literal["equal", "balanced"] = "equal"
    loss: ComponentSpec | None = None

    @model_validator(mode="after")
    def _check_against_type(self) -> Self:
        type_class, prefix = self.type_class, self.sources[0].prefix
        if type_class.required_hop_ms not in (None, self.hop_ms):
            raise InputError(
                f"{prefix}hop_ms={self.hop_ms}: {type_class.level} labels are scored every "
                f"{type_class.required_hop_ms} ms"
            )
        choices = [name for name, m in type_class.get_metrics().items() if m.scope == "epoch"]
        if self.metric not in choices:
            raise InputError(f"{prefix}metric={self.metric}: should be {' or '.join(choices)}")
        return self

    @property
    def type_class(self) -> builtins.type[TaskType]:
        return get_source_type(self.type, self.sources[0])

    @property
    def chunk_frames(self) -> int:
        return max(2, self.chunk_ms // self.hop_ms)

    @property
    def resolution(self) -> Resolution:
        return Resolution(window_ms=self.window_ms, hop_ms=self.hop_ms)


class TrainerConfig(Section, extra="allow", frozen=True):
    """Arguments of Lightning's `Trainer`. None selects Lightning's default."""

    max_epochs: PositiveInt | None = 500
    min_epochs: NonNegativeInt | None = None
    max_steps: int | None = None
    max_time: str | None = None
    accelerator: str | None = "auto"
    devices: int | list[int] | str | None = 1
    num_nodes: PositiveInt | None = None
    precision: int | str | None = None
    deterministic: Literal[True, False, "warn"] | None = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    num_sanity_val_steps: int | None = 0
    enable_progress_bar: bool = True
    profiler: Literal["simple", "advanced", "pytorch"] | None = None

    @field_validator("enable_progress_bar", mode="before")
    @classmethod
    def _replace_null(cls, value: object) -> object:
        return True if value is None else value

    @field_validator("max_time", mode="before")
    @classmethod
    def _check_duration(cls, value: object) -> object:
        if value is not None and not re.fullmatch(r"\d+(:\d\d){3}", str(value)):
            raise ValueError("should be DD:HH:MM:SS")
        return value

    @field_validator("limit_train_batches", "limit_val_batches", mode="before")
    @classmethod
    def _check_batch_limit(cls, value: object) -> object:
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise ValueError("should be a number of batches, or a fraction such as 0.5")
        return value

    @property
    def is_global_zero(self) -> bool:
        """Whether this process has rank 0, where torchrun or Slurm starts several for one job."""
        if self.devices == 1 and self.num_nodes in (None, 1):
            return True
        return not any(int(os.environ.get(name, 0)) for name in RANK_VARIABLES)

    @property
    def lightning_options(self) -> dict[str, Any]:
        """Keyword arguments for `Trainer`. The progress bar is a callback of ours."""
        return self.model_dump(exclude_none=True, exclude={"enable_progress_bar"})


class OptimizationConfig(Section, frozen=True):
    """The top-level keys that control weight updates and early stopping."""

    schedule: str = "alternate"
    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: PositiveFloat = 0.001
    learning_rate_falls: bool = False
    weight_decay: float = Field(default=0, ge=0)
    weight_averaging: float = Field(default=0, ge=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    adam_per_task: bool = False
    gradient_clip: PositiveFloat | None = None
    """The maximum gradient norm."""
    accumulate_batches: PositiveInt = 1
    cuda_graphs: Literal["auto", True, False] = False
    patience: PositiveInt | None = 10
    """Epochs without improvement before early stopping. None disables it."""
    min_epoch_batches: PositiveInt = 20

    @field_validator("schedule")
    @classmethod
    def _check_schedule(cls, schedule: str) -> str:
        if schedule not in (names := ("alternate", "sum", *TORCHJD_METHODS)):
            raise ValueError(f"should be one of {', '.join(names)}")
        if schedule in TORCHJD_METHODS and not find_spec("torchjd"):
            raise ValueError("needs an extra: pip install '.[gradients]'")
        return schedule

    @field_validator("adam_per_task")
    @classmethod
    def _check_adam_per_task(cls, adam_per_task: bool, info: ValidationInfo) -> bool:
        if adam_per_task and info.data.get("schedule", "alternate") != "alternate":
            raise ValueError("needs schedule=alternate; the other schedules make one update a step")
        return adam_per_task


def get_default_cache_directory() -> Path:
    directory = os.environ.get("MTLSPEECH_CACHE") or platformdirs.user_cache_path("mtlspeech")
    return Path(directory).expanduser()


def _build_default_frontend() -> Frontend:
    values = {"name": "mspec", "bands": 42, "window": "hann", "log_floor": 1e-8, "delta_frames": 2}
    return get_frontend_class(values["name"]).model_validate(values)


class TrainConfig(OptimizationConfig, frozen=True):
    """All settings of one training job; `docs/configuration.md` describes each."""

    tasks: dict[str, TaskConfig] = {}
    """In update order. If empty, `train_model` selects the default tasks."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    fold: NonNegativeInt = 0
    seed: Seed = 0
    skip_faulty: bool = False
    init: Path | None = None
    allow_known_speakers: bool = False
    net: NetConfig = NetConfig()
    feat: StoredFrontend = Field(default_factory=_build_default_frontend)
    augment: AugmentConfig = AugmentConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: dict[str, ComponentSpec] = {}
    """By name; in addition to TensorBoard."""
    callbacks: dict[str, ComponentSpec] = {}
    """By name; in addition to the built-in callbacks."""
    demo: bool = False
    """Whether the corpus roots are the demo speech's, which may not be written yet."""
    cache_dir: Path = Field(default_factory=get_default_cache_directory)

    @property
    def optimization(self) -> OptimizationConfig:
        return OptimizationConfig(**self.model_dump(include=set(OptimizationConfig.model_fields)))

    @property
    def run_seed(self) -> int:
        """The seed combined with the fold, so that folds differ even on an official split."""
        return (self.seed + 1_000_003 * self.fold) % (1 << 32)

    @property
    def channels(self) -> list[int]:
        """The channels of the 2-D convolutions. They need a frequency axis."""
        has_bands = self.feat.layout.band_centers is not None
        has_front = has_bands and "channels" in self.net.trunk_class.net_keys
        return self.net.channels if has_front else []

    @property
    def task_groups(self) -> list[list[str]]:
        """The task names of each network."""
        return [list(self.tasks)] if self.net.shared else [[task] for task in self.tasks]

    def get_sampling_unit(self, task: str) -> SamplingUnit:
        """Return the trunk's first sampling unit that the task's type accepts."""
        accepted_units = self.tasks[task].type_class.sampling_units
        for unit in self.net.trunk_class.sampling_units:
            if unit in accepted_units:
                return unit
        raise InputError(
            f"{task}.type={self.tasks[task].type}: cannot train with net.kind={self.net.kind}"
        )

    def get_dropout(self, task: str) -> float:
        return 0.0 if task in self.net.without_dropout else self.dropout
