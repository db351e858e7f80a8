"""The `Trunk` interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

from torch import Tensor, nn

from mtlspeech.features.base import FeatureLayout
from mtlspeech.registry import ComponentSpec, find_components
from mtlspeech.tasks.base import SamplingUnit


class TrunkSpec(NamedTuple):
    """The input layout, and the `net` settings."""

    layout: FeatureLayout
    hidden: Sequence[int]
    channels: Sequence[int] = ()
    context: int = 0
    custom_trunk: ComponentSpec | None = None


class Trunk(nn.Module, ABC):
    kind: ClassVar[str]
    sampling_units: ClassVar[tuple[SamplingUnit, ...]]
    """In order of preference. A task trains on the first that its type accepts."""
    net_keys: ClassVar[tuple[str, ...]] = ("hidden",)
    """The fields of `TrunkSpec` that it uses, of `hidden`, `channels` and `context`."""

    output_size: int
    context: int | None
    """The input frames on each side that an output frame depends on; None if unbounded."""
    training_context: int = 0
    """The frames that `forward` consumes at each end in training. Otherwise it is `context`."""
    norm_sizes: Sequence[int] = ()
    """The sizes of the batch norms that each task supplies to `forward`."""

    @classmethod
    @abstractmethod
    def from_spec(cls, spec: TrunkSpec) -> Self:
        """Loading builds on the meta device, so a buffer that is not stored needs a `device`."""

    @abstractmethod
    def forward(
        self, features: Tensor, mask: Tensor | None, dropout: float, norms: nn.ModuleList
    ) -> Tensor:
        """Map `[batch, time + 2 * context, input_size]` to `[batch, time, output_size]`.

        `mask` is `[batch, time]` and false on padding, or None without padding. `dropout` is the
        task's rate, and zero outside training.
        """


def get_trunk_class(kind: str) -> type[Trunk]:
    """Return the class for `net.kind`, or raise `ValueError`."""
    classes = {trunk.kind: trunk for trunk in find_components(Trunk)}  # type: ignore[type-abstract]
    if kind not in classes:
        raise ValueError(f"should be one of {', '.join(classes)}")
    return classes[kind]
