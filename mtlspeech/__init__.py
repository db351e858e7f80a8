"""One network for several speech tasks, trained from separately labeled corpora."""

from importlib import import_module
from typing import TYPE_CHECKING

from mtlspeech.errors import InputError

if TYPE_CHECKING:
    from mtlspeech.api import evaluate_model, train_model
    from mtlspeech.config import TrainConfig
    from mtlspeech.inference.recognizer import Recognizer

__all__ = ["InputError", "Recognizer", "TrainConfig", "evaluate_model", "train_model"]

# Imported on first use, so that `import mtlspeech` loads neither torch nor Hydra.
_LAZY_EXPORTS = {
    "Recognizer": "mtlspeech.inference.recognizer",
    "TrainConfig": "mtlspeech.config",
    "evaluate_model": "mtlspeech.api",
    "train_model": "mtlspeech.api",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'mtlspeech' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
