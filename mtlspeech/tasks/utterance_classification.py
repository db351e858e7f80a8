"""One class for each utterance, such as an emotion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from mtlspeech.corpora.corpus import Span, Utterance
from mtlspeech.scoring.metrics import SUPPORT, Metric, Sums, average_ratios
from mtlspeech.tasks.base import MAIN_TABLE, Array, Examples, Reference, Tables
from mtlspeech.tasks.classification import ACCURACY, CORRECT, MACRO_F1, ClassificationType
from mtlspeech.tasks.predictions import Label, Window
from mtlspeech.tasks.utterance import UtteranceTaskType

if TYPE_CHECKING:
    from torch import Tensor

LOG_TEMPERATURE_BOUNDS = (-3, 3)
CALIBRATION_BINS = 10


def compute_unweighted_accuracy(sums: Sums) -> NDArray[np.float64]:
    """Return the mean recall of the classes that occur."""
    return average_ratios(sums[..., CORRECT, :], sums[..., SUPPORT, :])


def fit_temperature(probabilities: Array, labels: Array) -> float:
    """Return the temperature that minimizes the cross entropy of `[items, classes]` probabilities.

    The targets are smoothed by one extra error, or a few correct items would give certainty.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    if not len(labels):
        return 1.0
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(probabilities.astype(np.float64))
    smoothing = 1 / (len(labels) + 2)

    def compute_loss(log_temperature: float) -> float:
        scaled = log_softmax(log_probabilities / math.exp(log_temperature), axis=1)
        scaled = scaled.clip(math.log(1e-300))
        of_labels = scaled[np.arange(len(labels)), labels]
        return -float((1 - smoothing) * of_labels.mean() + smoothing * scaled.mean())

    optimum = minimize_scalar(compute_loss, bounds=LOG_TEMPERATURE_BOUNDS, method="bounded")
    return math.exp(optimum.x)


class UtteranceClassification(ClassificationType, UtteranceTaskType):
    """An output is `[classes]` calibrated probabilities."""

    default_metric = "unweighted_accuracy"
    normalize_label = str.casefold
    label_unit = ""

    temperature: PositiveFloat = 1

    def encode_targets(self, utterance: Utterance, frame_count: int) -> Array:
        return np.array([self.class_indices[str(utterance.label)]])

    def select_examples(self, logits: Tensor, mask: Tensor, targets: Tensor) -> Examples:
        logits, targets, mask = super().select_examples(logits, mask, targets)
        return self.build_examples(logits, targets[:, 0], mask)

    def fit_decoder(
        self, train: Sequence[Reference], validation: Sequence[Reference], outputs: Sequence[Array]
    ) -> None:
        super().fit_decoder(train, validation, outputs)
        labels = np.concatenate([reference.targets for reference in validation])
        is_trained = labels < len(self.classes)
        self.temperature = fit_temperature(np.stack(outputs)[is_trained], labels[is_trained])

    def pool_logits(self, logits: Tensor, energies: Tensor) -> Tensor:
        probabilities = super().pool_logits(logits, energies)
        return (probabilities.log() / self.temperature).softmax(dim=-1)

    def build_prediction(
        self, output: Array | None, windows: Sequence[tuple[Span, Array | None]]
    ) -> Label:
        labelled = (Window(*span, *self._select_class(values)) for span, values in windows)
        return Label(*self._select_class(output), tuple(labelled))

    @property
    def csv_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    def tabulate_outputs(self, references: Sequence[Reference], outputs: Sequence[Array]) -> Tables:
        probabilities = self._stack_probabilities(outputs)
        columns = zip(self.all_classes, probabilities.T, strict=True)
        return {
            MAIN_TABLE: {
                "utterance": [reference.id for reference in references],
                "speaker": [reference.speaker for reference in references],
                "label": [reference.utterance.label for reference in references],
                "predicted": self.all_classes[probabilities.argmax(axis=1)],
                **{f"p_{name}": column for name, column in columns},
            }
        }

    @classmethod
    def get_metrics(cls, columns: Sequence[str] = ()) -> dict[str, Metric]:
        return {
            "accuracy": ACCURACY,
            "unweighted_accuracy": Metric(compute_unweighted_accuracy, "UA"),
            "macro_f1": MACRO_F1,
        }

    def compute_diagnostics(
        self, references: Sequence[Reference], outputs: Sequence[Array]
    ) -> dict[str, float]:
        import torch
        from torchmetrics.functional.classification import multiclass_calibration_error

        probabilities = torch.from_numpy(self._stack_probabilities(outputs))
        labels = torch.from_numpy(np.concatenate([reference.targets for reference in references]))
        error = multiclass_calibration_error(
            probabilities, labels, len(self.all_classes), CALIBRATION_BINS
        )
        return {"calibration_error": error.item()}

    def _select_class(self, output: Array | None) -> tuple[str | None, dict[str, float]]:
        if output is None:
            return None, {}
        return self.classes[output.argmax()], dict(zip(self.classes, output.tolist(), strict=True))

    def _stack_probabilities(self, outputs: Sequence[Array]) -> Array:
        """Return `[utterances, all_classes]`, with zeros for the untrained classes."""
        return np.pad(np.stack(outputs), ((0, 0), (0, len(self.other_classes))))
