"""`Task`: a corpus with its splits, features and targets, ready for training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mtlspeech.corpora.corpus import SPLITS, Corpus, Split, Utterance
from mtlspeech.corpora.splits import Partition
from mtlspeech.errors import InputError
from mtlspeech.features.frames import IGNORE_INDEX, Frames, Indices
from mtlspeech.tasks.base import Reference, TaskOptions, TaskType

SILENCE_SAMPLE_FRAMES = 50_000
SILENCE_QUANTILE = 0.01
SILENCE_MARGIN = math.log(4)  # 6 dB


@dataclass(frozen=True)
class SplitData:
    references: Sequence[Reference]
    starts: Indices
    """Each utterance's first row in `Frames.values`."""
    labelled_rows: Indices
    """The rows that have a target."""


@dataclass(frozen=True)
class Task:
    options: TaskOptions
    task_type: TaskType
    corpus: Corpus
    protocol: str
    frames: Frames
    splits: dict[Split, SplitData]

    @classmethod
    def from_corpus(
        cls,
        corpus: Corpus,
        partition: Partition,
        frames: Frames,
        type_class: type[TaskType],
        options: TaskOptions,
    ) -> "Task":
        indices = {split: np.flatnonzero(np.array(partition.splits) == split) for split in SPLITS}
        train = [corpus.utterances[index] for index in indices["train"]]
        task_type = type_class.from_corpus(corpus, train, options)
        splits = {}
        for split in SPLITS:
            splits[split] = _build_split(corpus, frames, task_type, indices[split])
            if not len(splits[split].labelled_rows):
                raise InputError(
                    f"{corpus.location}: the {split} split of {options.name} has no labelled frames"
                )
        task_type.silence_below = _compute_silence_threshold(frames, splits["train"].labelled_rows)
        return cls(options, task_type, corpus, corpus.caveats + partition.protocol, frames, splits)

    @property
    def name(self) -> str:
        return self.options.name

    def compute_digest(self) -> str:
        return self.corpus.compute_digest(self.task_type.annotation_columns)

    @property
    def utterances_by_split(self) -> dict[Split, list[Utterance]]:
        return {
            split: [reference.utterance for reference in data.references]
            for split, data in self.splits.items()
        }

    @property
    def masked_fraction(self) -> float:
        """The fraction of all frames that have no target."""
        labelled_count = sum(len(data.labelled_rows) for data in self.splits.values())
        return 1 - labelled_count / len(self.frames.values)

    @cached_property
    def mean_and_std(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of each feature, over the labelled training frames."""
        return self.frames.compute_mean_and_std(self.splits["train"].labelled_rows)


def _build_split(
    corpus: Corpus, frames: Frames, task_type: TaskType, indices: Indices
) -> SplitData:
    starts, frame_counts = frames.offsets[indices], np.diff(frames.offsets)[indices]
    references = [
        task_type.build_reference(corpus, corpus.utterances[index], frame_count)
        for index, frame_count in zip(indices.tolist(), frame_counts.tolist(), strict=True)
    ]
    rows = np.concatenate(list(map(np.arange, starts, starts + frame_counts)))
    if task_type.has_frame_targets:
        rows = rows[np.concatenate([r.targets for r in references]) != IGNORE_INDEX]
    return SplitData(references, starts, rows)


def _compute_silence_threshold(frames: Frames, rows: Indices) -> float:
    import torch

    sample = torch.from_numpy(frames.values[rows[:: len(rows) // SILENCE_SAMPLE_FRAMES + 1]])
    energies = frames.frontend.compute_energy(sample).float()
    return energies.quantile(SILENCE_QUANTILE).item() - SILENCE_MARGIN
