"""What frame and utterance classification share: classes, cross entropy and counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from mtlspeech.corpora.corpus import Corpus, Utterance, check_classes, list_classes
from mtlspeech.errors import InputError
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.scoring.metrics import (
    SUPPORT,
    Metric,
    Statistics,
    Sums,
    average_ratios,
    divide_or_zero,
)
from mtlspeech.tasks.base import (
    DEFAULT_TYPE,
    MAIN_TABLE,
    Criterion,
    Examples,
    Loss,
    Reference,
    RowCounter,
    TaskOptions,
    TaskType,
)

if TYPE_CHECKING:
    from torch import Tensor

CORRECT, PREDICTED = 1, 2  # the sums after `SUPPORT`


def compute_accuracy(sums: Sums) -> NDArray[np.float64]:
    return divide_or_zero(sums[..., CORRECT, :].sum(axis=-1), sums[..., SUPPORT, :].sum(axis=-1))


def compute_macro_f1(sums: Sums) -> NDArray[np.float64]:
    """Return the mean F1 of the classes that occur or are predicted."""
    totals = sums[..., SUPPORT, :] + sums[..., PREDICTED, :]
    return average_ratios(2 * sums[..., CORRECT, :], totals)


ACCURACY = Metric(compute_accuracy, "accuracy")
MACRO_F1 = Metric(compute_macro_f1, "macro-F1", scope="report")


@dataclass(frozen=True)
class CrossEntropy:
    class_weights: tuple[float, ...] | None
    label_smoothing: float

    def __call__(self, examples: Examples) -> Loss:
        from torch.nn.functional import nll_loss

        from mtlspeech.utils.devices import get_constant

        logits, targets, mask = examples
        log_probabilities, count = logits.log_softmax(dim=1), mask.sum().clamp_min(1)
        losses = nll_loss(log_probabilities, targets, ignore_index=IGNORE_INDEX, reduction="none")
        is_correct = log_probabilities.detach().argmax(dim=1) == targets
        curves = {"loss": losses.detach().sum() / count, "frame_accuracy": is_correct.sum() / count}
        if self.label_smoothing:
            losses = losses.lerp(-log_probabilities.mean(dim=1) * mask, self.label_smoothing)
        if self.class_weights:
            losses = losses * get_constant(self.class_weights, logits.device)[targets]
        return Loss(losses.sum() / count, curves)


class ClassificationType(TaskType):
    """A target is an index into `all_classes`."""

    name = DEFAULT_TYPE
    column_metrics = {"recall": ACCURACY._replace(label="recall")}
    normalize_label: ClassVar[Callable[[str], str]]
    """Gives the form in which `evaluate` matches another corpus's labels."""
    label_unit: ClassVar[str]
    """What carries a label, as a prefix for the counts of skipped items."""

    classes: tuple[str, ...]
    """The classes of the training split, which are the network's outputs."""
    other_classes: tuple[str, ...] = Field(default=(), exclude=True)

    @field_validator("classes")
    @classmethod
    def _check_unique(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(classes)) != len(classes):
            raise ValueError("a class is named twice")
        return classes

    @classmethod
    def check_corpus(cls, corpus: Corpus) -> None:
        super().check_corpus(corpus)
        super().check_corpus(corpus)
        check_classes(corpus)

    @classmethod
    def derive_fields(
        cls, corpus: Corpus, train: Sequence[Utterance], options: TaskOptions
    ) -> dict[str, Any]:
        if len(classes := list_classes(train)) < 2:
            raise InputError(
                f"{corpus.location}: classification needs two classes, but the train split of "
                f"{options.name} has {f'only {classes[0]!r}' if classes else 'none'}"
            )
        other_classes = tuple(sorted(set(corpus.classes) - set(classes)))
        return {"classes": classes, "other_classes": other_classes}

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes

    @property
    def untrained_classes(self) -> tuple[str, ...]:
        return self.other_classes

    @cached_property
    def all_classes(self) -> NDArray[np.object_]:
        """The trained classes, then the untrained ones, which are never predicted."""
        return np.array(self.classes + self.other_classes, dtype=object)

    @cached_property
    def class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.all_classes)}

    def build_examples(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Examples:
        """Return `[examples]` targets, with `IGNORE_INDEX` also for the untrained classes."""
        mask = mask & (targets < len(self.classes))
        return Examples(logits, targets.where(mask, IGNORE_INDEX), mask)

    def build_criterion(self, train: Sequence[Reference], options: TaskOptions) -> Criterion:
        if options.class_weights != "balanced":
            return CrossEntropy(None, options.label_smoothing)
        targets = np.concatenate([np.broadcast_to(r.targets, r.frame_count) for r in train])
        frame_counts = np.bincount(targets[targets != IGNORE_INDEX], minlength=len(self.classes))
        weights = 1 / np.maximum(frame_counts, 1)
        weights = weights * frame_counts.sum() / (weights @ frame_counts)  # a mean of 1 per frame
        return CrossEntropy(tuple(weights.tolist()), options.label_smoothing)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def match_corpus(self, corpus: Corpus) -> tuple[Corpus, tuple[str, ...]]:
        normalize = type(self).normalize_label
        names = {normalize(name): name for name in self.classes}
        unmatched = tuple(name for name in corpus.classes if normalize(name) not in names)
        if len(unmatched) == len(corpus.classes):
            raise InputError(
                f"{corpus.location}: none of its classes ({' '.join(unmatched):.200}) is the "
                f"model's ({' '.join(self.classes):.200})",
                hint="rename them with labels={old:new}",
            )
        skipped = Counter(
            f"{self.label_unit}labelled {label}"
            for utterance in corpus.utterances
            for label in (utterance.label, *(segment.label for segment in utterance.segments))
            if label in unmatched
        )
        renamed = (
            utterance.rename_labels(lambda label: names.get(normalize(label)))
            for utterance in corpus.utterances
        )
        counts = {  # published by split for timed labels, and otherwise by class
            key: count
            for key, count in corpus.counts.items()
            if self.has_frame_targets or normalize(key) in names
        }
        utterances = tuple(utterance for utterance in renamed if utterance.labels)
        left_out = corpus.left_out + skipped
        return replace(corpus, utterances=utterances, left_out=left_out, counts=counts), unmatched

    def list_caveats(self, corpus: Corpus) -> list[str]:
        absent = " ".join(sorted(set(self.classes) - set(corpus.classes)))
        return (
            [f"the model can also predict {absent}, which is always wrong here"] if absent else []
        )

    @classmethod
    def compute_statistics(cls, count_rows: RowCounter) -> Statistics:
        return count_predictions(count_rows(MAIN_TABLE, "speaker", "label", "predicted"))


def count_predictions(rows: Mapping[tuple[str, ...], int]) -> Statistics:
    """Reduce row counts by speaker, true class and predicted class."""
    speakers = sorted({speaker for speaker, _, _ in rows})
    classes = sorted({name for _, *names in rows for name in names})
    speaker_indices, labels, predictions = map(
        np.searchsorted, (speakers, classes, classes), zip(*rows, strict=True)
    )
    counts = np.array(list(rows.values()))
    sums = np.zeros((len(speakers), 3, len(classes)))
    np.add.at(sums[:, SUPPORT], (speaker_indices, labels), counts)
    np.add.at(sums[:, CORRECT], (speaker_indices, labels), counts * (labels == predictions))
    np.add.at(sums[:, PREDICTED], (speaker_indices, predictions), counts)
    confusions = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusions, (labels, predictions), counts)
    return Statistics(speakers, classes, sums, confusions)
