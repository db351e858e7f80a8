"""The frontend interface. A subclass in any module of this package is registered by its `names`."""

from abc import abstractmethod
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, SerializeAsAny

from mtlspeech.errors import InputError, validate_config
from mtlspeech.registry import find_components

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mtlspeech.features.extraction import Extractor
    from mtlspeech.features.frames import Resolution

# conf/train.yaml puts these keys in the `feat` section, whichever frontend is selected.
SPECTRAL_KEYS = frozenset({"bands", "window", "log_floor", "delta_frames", "relative_level"})


class FeatureLayout(NamedTuple):
    """The layout of one frame as the trunk receives it, after the adapter."""

    size: int
    planes: int = 1
    """The number of equal, consecutive parts of a frame, such as values and their deltas."""
    band_centers: NDArray[np.float64] | None = None
    """`[size // planes]` in Hz if the first plane holds log band energies, otherwise None."""


class Frontend(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The definition of a feature. Its fields are the `feat` keys, and are stored in model.json.

    A subclass must define `names`, `frame_size` and `build_extractor`.
    """

    names: ClassVar[tuple[str, ...]]
    """The values of `feat.name` that select this class."""
    version: ClassVar[int] = 1
    """Part of the cache key. Increment it whenever equal fields give different features."""
    storage_dtype: ClassVar[str] = "float32"
    recipe: ClassVar[str] = "scratch"
    """The `experiment` that is suggested when an `init` model of this frontend does not fit."""

    name: str

    @classmethod
    def from_config(cls, section: Mapping[str, Any], override_keys: Container[str]) -> Self:
        """Validate the `feat` section. `override_keys` are the full keys that the user set."""
        return validate_config(cls, cls._drop_unused_keys(section, override_keys), "feat.")

    @classmethod
    def _drop_unused_keys(
        cls, section: Mapping[str, Any], override_keys: Container[str]
    ) -> dict[str, Any]:
        unused_keys = SPECTRAL_KEYS - cls.model_fields.keys()
        for key in sorted(unused_keys):
            if f"feat.{key}" in override_keys:
                raise InputError(
                    f"feat.{key}: is for mspec and mfcc, and not for feat={section['name']}"
                )
        return {key: value for key, value in section.items() if key not in unused_keys}

    @property
    @abstractmethod
    def frame_size(self) -> int:
        """The number of values that are extracted and cached for each frame."""

    @property
    def layout(self) -> FeatureLayout:
        return FeatureLayout(self.frame_size)

    @abstractmethod
    def build_extractor(self, resolutions: Sequence["Resolution"]) -> "Extractor":
        """Build the module that computes this feature at each of `resolutions`, on the CPU."""

    def compute_energy(self, features: "Tensor") -> "Tensor":
        """Return the natural log energy `[...]` of `[..., frame_size]` features; ONNX-traceable.

        Pooling ignores frames of very low energy. With this constant default it ignores none.
        """
        return features.new_zeros(features.shape[:-1])

    def build_adapter(self) -> "nn.Module":
        """Build one task's trainable module from `[..., frame_size]` to `[..., layout.size]`."""
        from torch import nn

        return nn.Identity()

    def get_config_values(self) -> dict[str, Any]:
        """Return the `feat` section that config.yaml and the run identity record."""
        return self.model_dump(mode="json")

    def get_compatibility_values(self) -> dict[str, Any]:
        """Return the `feat` values, with `name`, that a run must share with its `init` model."""
        return self.model_dump(mode="json")

    def get_init_overrides(self, model_directory: Path) -> dict[str, Any]:
        """Return the `feat` values that a run with the same `name` inherits from this model."""
        return {}

    def save_assets(self, model_directory: Path) -> None:
        """Write the files that `build_extractor` needs and could not otherwise obtain."""

    def locate_assets(self, model_directory: Path) -> Self:
        """Return this frontend, reading the files of `save_assets` from `model_directory`."""
        return self


def get_frontend_class(name: object) -> type[Frontend]:
    """Return the class that `feat.name` selects. This imports every frontend, and so torch."""
    frontend_classes = find_components(Frontend)  # type: ignore[type-abstract]
    for frontend_class in frontend_classes:
        if name in frontend_class.names:
            return frontend_class
    choices = sorted(name for frontend_class in frontend_classes for name in frontend_class.names)
    raise InputError(f"feat.name={name}: should be one of {', '.join(choices)}")


def _validate_frontend(value: object) -> Frontend:
    if isinstance(value, Frontend):
        return value
    try:
        frontend_class = get_frontend_class(value.get("name") if isinstance(value, dict) else None)
    except InputError as error:
        raise ValueError(str(error)) from error  # pydantic adds the location to a ValueError
    return frontend_class.model_validate(value)


StoredFrontend = Annotated[SerializeAsAny[Frontend], BeforeValidator(_validate_frontend)]
"""The type of a pydantic field that holds any frontend, selected by its `name`."""
