"""The frontend for pretrained encoders, from the Hugging Face Hub or a local directory."""

import hashlib
import json
import re
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, cast

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from mtlspeech.corpora.files import resolve_path
from mtlspeech.errors import InputError, validate_config
from mtlspeech.features.base import FeatureLayout, Frontend
from mtlspeech.features.encoders import Encoder, EncoderExtractor, Wav2Vec2Encoder, WhisperEncoder
from mtlspeech.features.extraction import Extractor
from mtlspeech.features.frames import Resolution
from mtlspeech.utils.storage import hash_file

CONFIG_FILE, ENCODER_DIRECTORY = "config.json", "encoder"
LOCAL_REVISION_PREFIX = "sha256:"
HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
UNUSED_WEIGHT_PREFIXES = ("decoder.", "masked_spec_embed")
Layers = Annotated[list[PositiveInt], Field(min_length=1)]


class EncoderFamily(NamedTuple):
    """Architectures that one `Encoder` class runs, and the keys of their config.json."""

    encoder_class: type[Encoder]
    model_types: tuple[str, ...]
    depth_key: str
    width_key: str
    default_depth_fractions: tuple[float, ...]
    config_overrides: Mapping[str, int]


FAMILIES = {
    "whisper": EncoderFamily(
        encoder_class=WhisperEncoder,
        model_types=("whisper",),
        depth_key="encoder_layers",
        width_key="d_model",
        default_depth_fractions=(1 / 2, 3 / 4),
        config_overrides={"decoder_layers": 0},
    ),
    "wav2vec2": EncoderFamily(
        encoder_class=Wav2Vec2Encoder,
        model_types=("wav2vec2", "hubert", "wavlm"),
        depth_key="num_hidden_layers",
        width_key="hidden_size",
        default_depth_fractions=(1 / 4, 2 / 3),
        config_overrides={},
    ),
}


class EncoderConfig(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """The `feat` section before `revision` and `layers` are resolved."""

    name: str
    model: str = Field(min_length=1)
    revision: str | None
    layers: Layers | None


class PretrainedFrontend(Frontend, frozen=True):
    """A frame holds the normalized outputs of an encoder's `layers`, and then its log energy."""

    names = tuple(FAMILIES)
    version = 1
    storage_dtype = "float16"
    recipe = "pretrained"

    model: str = Field(min_length=1)
    """A Hub name, or the last component of a local directory's path."""
    revision: str
    """A Hub commit, or a digest of a local directory's files."""
    layers: Layers
    width: PositiveInt
    # Paths of this machine, which model.json does not store.
    _directory: Path | None = None
    _configured_model: str | None = None

    @classmethod
    def from_config(cls, section: Mapping[str, Any], override_keys: Container[str]) -> Self:
        """Resolve the exact revision and the layers. Only the encoder's config is downloaded."""
        values = cls._drop_unused_keys(section, override_keys)
        config = validate_config(EncoderConfig, values, "feat.")
        _require_transformers(f"feat={config.name}")
        path = resolve_path(config.model)
        directory = path if path.is_dir() else None
        config_path, revision = _resolve_revision(config, directory)
        depth, width = _read_depth_and_width(config_path, config)
        fractions = FAMILIES[config.name].default_depth_fractions
        layers = config.layers or [max(1, round(fraction * depth)) for fraction in fractions]
        if max(layers) > depth:
            raise InputError(f"feat.layers={layers}: {config.model} has layers 1 to {depth}")
        frontend = cls(
            name=config.name,
            model=directory.name if directory else config.model,
            revision=revision,
            layers=sorted(set(layers)),
            width=width,
        )
        return frontend._copy_with_source(directory, config.model)

    @property
    def is_local(self) -> bool:
        return self.revision.startswith(LOCAL_REVISION_PREFIX)

    @property
    def frame_size(self) -> int:
        return len(self.layers) * self.width + 1

    @property
    def layout(self) -> FeatureLayout:
        return FeatureLayout(self.width)

    def build_extractor(self, resolutions: Sequence[Resolution]) -> Extractor:
        encoder = FAMILIES[self.name].encoder_class(self._load_model(), self.layers)
        return EncoderExtractor(encoder, resolutions)

    def compute_energy(self, features: Tensor) -> Tensor:
        return features[..., -1]

    def build_adapter(self) -> nn.Module:
        return LayerMix(len(self.layers), self.width)

    def get_config_values(self) -> dict[str, Any]:
        return self.model_dump(exclude={"width"}) | {"model": self._configured_model or self.model}

    def get_compatibility_values(self) -> dict[str, Any]:
        return self.model_dump(exclude={"model", "width"})  # the revision identifies the weights

    def get_init_overrides(self, model_directory: Path) -> dict[str, Any]:
        model = str(model_directory / ENCODER_DIRECTORY) if self.is_local else self.model
        return {"model": model, "revision": self.revision, "layers": self.layers}

    def save_assets(self, model_directory: Path) -> None:
        """Copy a local encoder, which could not be downloaded again."""
        if self._directory:
            (model_directory / ENCODER_DIRECTORY).mkdir(parents=True, exist_ok=True)
            for path in _list_encoder_files(self._directory):
                shutil.copyfile(path, model_directory / ENCODER_DIRECTORY / path.name)

    def locate_assets(self, model_directory: Path) -> Self:
        if not self.is_local:
            return self
        directory = model_directory / ENCODER_DIRECTORY
        return self._copy_with_source(directory, str(directory))

    def _copy_with_source(self, directory: Path | None, configured_model: str) -> Self:
        frontend: Any = self.model_copy()  # private attributes are not frozen
        frontend._directory, frontend._configured_model = directory, configured_model
        return cast(Self, frontend)

    def _load_model(self) -> Any:
        """Load the transformers model up to the last of `layers`. No remote code is run."""
        _require_transformers(f"the encoder {self.model}")
        directory, family = self._directory, FAMILIES[self.name]
        if directory and (revision := _compute_local_revision(directory)) != self.revision:
            raise InputError(
                f"{directory}: not the encoder that the model was trained on; "
                f"its revision is {revision}, expected {self.revision}"
            )
        import transformers

        source = directory or self.model
        hint = "" if directory else _format_offline_hint(f"{source} --revision {self.revision}")
        with (
            _suppress_transformers_logs(),
            _translate_hub_errors(f"{source}: the encoder could not be loaded", hint),
        ):
            model, loading_info = transformers.AutoModel.from_pretrained(
                source,
                revision=None if directory else self.revision,
                dtype=torch.float32,
                trust_remote_code=False,
                attn_implementation=None,  # a stored value could name a kernel to download
                output_loading_info=True,
                **{family.depth_key: max(self.layers), **family.config_overrides},
            )
        for key in sorted(loading_info["missing_keys"]):
            if not key.startswith(UNUSED_WEIGHT_PREFIXES):
                raise InputError(f"{source}: its weights lack the tensor {key}")
        return model


class LayerMix(nn.Module):
    """A trainable weighted mean of an encoder's layers."""

    def __init__(self, layer_count: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.shares = nn.Parameter(torch.zeros(layer_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map `[..., layer_count * width + 1]` to `[..., width]`."""
        weighted_layers = (
            weight * features.narrow(-1, index * self.width, self.width)
            for index, weight in enumerate(self.shares.softmax(dim=0))
        )
        return cast(Tensor, sum(weighted_layers))


def _require_transformers(subject: str) -> None:
    if not find_spec("transformers"):
        raise InputError(f"{subject} needs an extra: pip install '.[pretrained]'")


def _resolve_revision(config: EncoderConfig, directory: Path | None) -> tuple[Path, str]:
    """Return the path of the encoder's config.json, and its exact revision."""
    if directory:
        revision = _compute_local_revision(directory)
        if config.revision not in (None, revision):
            raise InputError(f"feat.revision={config.revision}: {directory} has {revision}")
        return directory / CONFIG_FILE, revision
    if not HUB_NAME_PATTERN.fullmatch(config.model):
        raise InputError(f"feat.model={config.model}: no such directory")
    from huggingface_hub import hf_hub_download

    message = f"feat.model={config.model}: not a directory, and the Hugging Face download failed"
    hint = f"{_format_offline_hint(config.model)}, or set feat.model=DIRECTORY"
    with _translate_hub_errors(message, hint):
        config_path = Path(hf_hub_download(config.model, CONFIG_FILE, revision=config.revision))
    return config_path, config_path.parent.name


def _compute_local_revision(directory: Path) -> str:
    digests = "".join(map(hash_file, _list_encoder_files(directory)))
    return LOCAL_REVISION_PREFIX + hashlib.sha256(digests.encode()).hexdigest()


def _list_encoder_files(directory: Path) -> list[Path]:
    weight_paths = sorted(directory.glob("model*.safetensors*"))
    weight_paths = weight_paths or sorted(directory.glob("pytorch_model*"))
    if not weight_paths or not (directory / CONFIG_FILE).is_file():
        raise InputError(
            f"{directory}: should contain an encoder's {CONFIG_FILE} and model.safetensors"
        )
    return [directory / CONFIG_FILE, *weight_paths]


def _read_depth_and_width(config_path: Path, config: EncoderConfig) -> tuple[int, int]:
    family = FAMILIES[config.name]
    try:
        values = json.loads(config_path.read_bytes())
        if (model_type := values["model_type"]) in family.model_types:
            return int(values[family.depth_key]), int(values[family.width_key])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{config_path}: damaged; expected JSON with model_type, "
            f"{family.depth_key} and {family.width_key}"
        ) from error
    raise InputError(
        f"feat.model={config.model}: its model_type is {model_type}, "
        f"but feat={config.name} requires {' or '.join(family.model_types)}"
    )


def _format_offline_hint(arguments: str) -> str:
    return f"without a network, run `hf download {arguments}` elsewhere and copy its cache here"


@contextmanager
def _translate_hub_errors(message: str, hint: str) -> Iterator[None]:
    """Raise `InputError` instead. The Hub, its HTTP client and the weight formats share no base."""
    try:
        yield
    except Exception as error:
        first_sentence = re.split(r"\.\s|\n", str(error).strip())[0]
        raise InputError(f"{message} ({first_sentence})", hint) from error


@contextmanager
def _suppress_transformers_logs() -> Iterator[None]:
    """Hide the progress bars and the warning about omitted layers, then restore the settings."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars
    from transformers import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            if are_progress_bars_disabled():  # transformers switches the Hub's bars with its own
                stack.callback(disable_progress_bars)
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
