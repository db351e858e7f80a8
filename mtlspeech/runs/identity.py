"""A run's identity: the settings, data and training version that determine its results."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel

TRAINING_VERSION = 1
"""Increment it when equal settings and data give other weights, or checkpoints change layout."""
# Commit 2cb323f stored this digest of its source. Its results equal version 1's, but its
# checkpoints have another layout.
VERSION_1_SOURCE_DIGEST = "b0ab839040eb70b7bf41"

# These never change a result.
IGNORED_KEYS = (
    "cache_dir",
    "cuda_graphs",
    "logger",
    "trainer.enable_progress_bar",
    "trainer.profiler",
)
# The values of keys that older runs did not store. A key whose default is null needs no entry.
ADDED_KEY_DEFAULTS = {
    "accumulate_batches": 1,
    "label_smoothing": 0,
    "learning_rate_falls": False,
    "optimizer": "adam",
    "weight_averaging": 0,
    "weight_decay": 0,
    "net.kind": "dense",
    "augment.colour_db": 0,
    "augment.gain_db": 0,
    "augment.jitter": 0,
    "augment.masked_bands": 0,
    "augment.reorder": 0,
    "augment.speed": 0,
    "augment.warp": 0,
}
ADDED_TASK_KEY_DEFAULTS = {"type": "classification"}
ADDED_SPECTRUM_KEY_DEFAULTS = {"feat.relative_level": False}
SPECTRAL_AUGMENTATION_KEYS = (
    "augment.warp",
    "augment.gain_db",
    "augment.colour_db",
    "augment.masked_bands",
)
FRONTENDS_WITHOUT_BANDS = ("mfcc", "wav2vec2", "whisper")

Settings = dict[str, Any]
"""By dotted config key. A null value has no entry."""


class Identity(BaseModel):
    """The content of `identity.json`."""

    format: Literal[1] = 1
    settings: Settings
    corpora: dict[str, str]
    """A digest of each task's audio and labels."""
    training_version: int | None = None
    source: str | None = None
    """A digest of the training source, which runs stored before there were versions."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], corpus_digests: dict[str, str]) -> Self:
        settings = flatten_config(config)
        return cls(
            settings={key: value for key, value in settings.items() if not is_corpus_path(key)},
            corpora=corpus_digests,
            training_version=TRAINING_VERSION,
        )

    @property
    def version_name(self) -> str:
        """A name, such as `v1`, that is equal for runs whose results are comparable."""
        if self.source is None:
            return f"v{self.training_version}"
        return "v1" if self.source == VERSION_1_SOURCE_DIGEST else self.source[:8]

    @property
    def is_current_version(self) -> bool:
        return self.version_name == f"v{TRAINING_VERSION}"

    def list_changes(self, stored: Self) -> list[str]:
        """Describe each difference from `stored` in the settings or, if none, in the data."""
        old, new = normalize_settings(stored.settings), normalize_settings(self.settings)
        return [
            f"{key} was {old.get(key)} and is now {new.get(key)}"
            for key in new | old
            if old.get(key) != new.get(key)
        ] or [
            f"the audio or labels of {task} have changed"
            for task, digest in self.corpora.items()
            if digest != stored.corpora.get(task)
        ]


def flatten_config(config: Mapping[str, Any]) -> Settings:
    """Return a nested config by dotted key, without `IGNORED_KEYS`."""

    def iterate_items(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            if (key := f"{prefix}{name}") in IGNORED_KEYS:
                continue
            if isinstance(value, dict) and name != "labels":
                yield from iterate_items(value, f"{key}.")
            elif isinstance(value, float) and value.is_integer():
                yield key, int(value)
            elif value is not None:
                yield key, value
            elif _is_component_argument(key):  # None need not be the argument's default
                yield key, "null"

    return dict(iterate_items(config, ""))


def is_corpus_path(key: str) -> bool:
    """Return whether `key` locates a corpus, which is compared by its digest instead."""
    return key.endswith((".root", ".alignments")) and not _is_component_argument(key)


def _is_component_argument(key: str) -> bool:
    return ".args." in key


def normalize_settings(settings: Settings) -> Settings:
    """Return `settings` for comparison: missing keys filled in, and ineffective ones removed."""
    if "tasks" not in settings:  # a vowel run
        return settings
    defaults = ADDED_KEY_DEFAULTS | {
        f"{task}.{key}": value
        for task in settings["tasks"]
        for key, value in ADDED_TASK_KEY_DEFAULTS.items()
    }
    if "feat.bands" in settings:
        defaults |= ADDED_SPECTRUM_KEY_DEFAULTS
    settings = settings | {key: value for key, value in defaults.items() if key not in settings}
    ineffective_keys = find_ineffective_keys(settings)
    return {key: value for key, value in settings.items() if key not in ineffective_keys}


def find_ineffective_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the keys that have no effect given the other `settings`, each with the condition."""
    if "tasks" not in settings:  # a vowel run
        return {}
    return _find_ineffective_net_keys(settings) | _find_ineffective_training_keys(settings)


def _find_ineffective_net_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    kind, head_layer_count = settings["net.kind"], settings.get("net.head_layers")
    conditions: dict[str, str] = {}
    if kind in ("dense", "custom"):
        keys = ("net.channels", *(f"{task}.chunk_ms" for task in settings["tasks"]))
        conditions |= dict.fromkeys(keys, f"with a {kind} network")
    elif settings["feat.name"] in FRONTENDS_WITHOUT_BANDS:
        conditions["net.channels"] = f"with feat={settings['feat.name']}"
    if kind == "custom":
        conditions["net.context"] = "with a custom network"
        if not head_layer_count or "net.head_width" in settings:  # else it sets the heads' width
            conditions["net.hidden"] = "with a custom network"
    if not head_layer_count:
        conditions["net.head_width"] = "with net.head_layers=0"
    return conditions


def _find_ineffective_training_keys(settings: Mapping[str, Any]) -> dict[str, str]:
    conditions = {
        f"{task}.class_weights": "with a custom loss"
        for task in settings["tasks"]
        if f"{task}.loss._target_" in settings
    }
    if len(conditions) == len(settings["tasks"]):
        conditions["label_smoothing"] = "with a custom loss"
    if len(settings["tasks"]) == 1:
        conditions |= dict.fromkeys(("schedule", "adam_per_task"), "with one task")
    has_noise = "augment.noise_db" in settings  # 0 dB is a level, and only null disables it
    if not has_noise and not any(settings.get(key) for key in SPECTRAL_AUGMENTATION_KEYS):
        conditions["augment.share"] = "without a spectral augmentation"
    if "init" not in settings:
        conditions["allow_known_speakers"] = "without init"
    return conditions
