"""A training dataset for each sampling unit. A batch is one gather from the task's features."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from mtlspeech.config import AugmentConfig
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.models.network import find_chunk_starts
from mtlspeech.tasks.base import Reference, SamplingUnit
from mtlspeech.tasks.data import Task
from mtlspeech.training.augmentation import Augmenter, DeviceRandomSource
from mtlspeech.training.cuda_graphs import GraphedFunction


class Batch(NamedTuple):
    inputs: Tensor
    """`[batch, time + 2 * context, frame_size]`"""
    mask: Tensor
    """`[batch, time]`, false on frames beyond the utterance."""
    targets: Tensor
    """`[batch, time]` for frame targets, and otherwise `[batch, values]`."""


class Selection(NamedTuple):
    """The dataset items of one batch, and the seed of its augmentation."""

    indices: Tensor
    seed: Sequence[int]


class BatchSpec(NamedTuple):
    batch_frames: int
    chunk_frames: int
    context: int
    """The frames that the trunk consumes at each end."""
    augment: AugmentConfig


def stack_targets(references: Sequence[Reference]) -> Tensor:
    """Return `[utterances, longest]` targets, padded with `IGNORE_INDEX`."""
    targets = [torch.from_numpy(reference.targets) for reference in references]
    return pad_sequence(targets, batch_first=True, padding_value=IGNORE_INDEX)


class TrainingDataset(Dataset[Batch], ABC):
    """Builds batches of the training split on the device of `features`."""

    item_count: int
    batch_size: int
    """In items."""
    has_fixed_shapes = True

    def __init__(self, task: Task, features: Tensor, spec: BatchSpec) -> None:
        train, device = task.splits["train"], features.device
        self.features, self.context = features, spec.context
        self.has_frame_targets = task.task_type.has_frame_targets
        self.rows = torch.from_numpy(train.labelled_rows).to(device)
        self.item_count = len(self.rows)
        frame_counts = torch.tensor([reference.frame_count for reference in train.references])
        self.first_rows = torch.from_numpy(train.starts).to(device)
        self.last_rows = self.first_rows + frame_counts.to(device) - 1
        if self.has_frame_targets:
            targets = torch.cat([torch.from_numpy(r.targets) for r in train.references])
            self.targets = targets.new_full((len(features),), IGNORE_INDEX, device=device)
            self.targets[self.rows] = targets[targets != IGNORE_INDEX].to(device)
        else:
            self.targets = stack_targets(train.references).to(device)

    @abstractmethod
    def __getitem__(self, selection: Selection) -> Batch: ...

    def enable_cuda_graph(self) -> None:
        """Build batches in a CUDA graph, if that takes many kernels."""

    def find_utterances(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.first_rows, rows, right=True) - 1

    def gather_features(self, rows: Tensor) -> Tensor:
        return self.features.index_select(0, rows.flatten()).view(*rows.shape, -1)

    def gather_targets(self, utterances: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        """Return the targets of `[batch, time]` rows, which lie in `[batch, 1]` utterances."""
        if self.has_frame_targets:
            return self.targets[rows].where(mask, IGNORE_INDEX)
        return self.targets[utterances[:, 0]]


class FrameDataset(TrainingDataset):
    """The paper's batches: single frames, each with its context."""

    def __init__(self, task: Task, features: Tensor, spec: BatchSpec) -> None:
        super().__init__(task, features, spec)
        self.batch_size, self.rows = spec.batch_frames, self.rows[:, None]
        self.mask = torch.ones(self.batch_size, 1, dtype=torch.bool, device=features.device)
        utterances = self.find_utterances(self.rows)
        self.item_targets = self.gather_targets(utterances, self.rows, self.mask[0])
        self.offsets = torch.arange(-self.context, self.context + 1, device=features.device)

    def __getitem__(self, selection: Selection) -> Batch:
        rows = self.rows.index_select(0, selection.indices)
        if self.context:
            utterances = self.find_utterances(rows)
            bounds = self.first_rows[utterances], self.last_rows[utterances]
            rows = (rows + self.offsets).clamp(*bounds)
        targets = self.item_targets.index_select(0, selection.indices)
        return Batch(self.gather_features(rows), self.mask[: len(rows)], targets)


class SequenceDataset(TrainingDataset):
    """Consecutive frames, with augmentation."""

    def __init__(self, task: Task, features: Tensor, spec: BatchSpec) -> None:
        super().__init__(task, features, spec)
        layout, (_, std) = task.frames.frontend.layout, task.mean_and_std
        self.augmenter = Augmenter(spec.augment, layout, std, features.device)
        self._graph: GraphedFunction[Tensor, Batch] | None = None

    def __getitem__(self, selection: Selection) -> Batch:
        self.augmenter.random.set_seed(selection.seed)
        if self._graph:  # the next replay overwrites the graph's outputs
            return Batch(*map(Tensor.clone, self._graph(selection.indices)))
        return self.build_batch(selection.indices)

    def enable_cuda_graph(self) -> None:
        if isinstance(random := self.augmenter.random, DeviceRandomSource):
            self._graph = GraphedFunction(self.build_batch, random.device, [random.generator])

    def build_batch(self, indices: Tensor) -> Batch:
        rows, first_rows, last_rows = self.select_rows(indices)
        clamped = rows.clamp(first_rows, last_rows)
        mask = clamped == rows
        inputs = self.augmenter.augment_features(self.gather_features(clamped))
        targets = self.gather_targets(self.find_utterances(first_rows), clamped, mask)
        if self.augmenter.config.reorder and self.has_frame_targets:
            inputs, targets = self.reorder_segments(inputs, mask, targets)
        if self.context:
            length = inputs.shape[1]
            frames = torch.arange(-self.context, length + self.context, device=inputs.device)
            inputs = inputs[:, frames.clamp(0, length - 1)]
        return Batch(inputs, mask, targets)

    @abstractmethod
    def select_rows(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `[batch, time]` feature rows, and the `[batch, 1]` first and last valid ones."""

    @abstractmethod
    def reorder_segments(
        self, inputs: Tensor, mask: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class ChunkDataset(SequenceDataset):
    """`chunk_frames` around each labelled frame."""

    def __init__(self, task: Task, features: Tensor, spec: BatchSpec) -> None:
        super().__init__(task, features, spec)
        self.batch_size = max(1, spec.batch_frames // spec.chunk_frames)
        length = spec.chunk_frames
        self.offsets = torch.arange(length, device=features.device) - length // 2

    def select_rows(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        centers = self.rows[indices][:, None]
        offsets = self.augmenter.draw_speeds(len(indices)) * self.offsets
        offsets = offsets + self.augmenter.random.draw_uniform(len(indices), 1)
        rows, utterances = centers + offsets.floor().long(), self.find_utterances(centers)
        first_rows, last_rows = self.first_rows[utterances], self.last_rows[utterances]
        if not self.has_frame_targets:  # shift the chunk to cover more of the utterance
            rows += (first_rows - rows[:, :1]).clamp_min(0) - (rows[:, -1:] - last_rows).clamp_min(
                0
            )
        return rows, first_rows, last_rows

    def reorder_segments(
        self, inputs: Tensor, mask: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.augmenter.reorder_segments(inputs, targets)


class UtteranceDataset(SequenceDataset):
    """Complete utterances, padded at the end. Long ones are cut if the task type allows chunks."""

    has_fixed_shapes = False

    def __init__(self, task: Task, features: Tensor, spec: BatchSpec) -> None:
        super().__init__(task, features, spec)
        train, can_cut = task.splits["train"], "chunk" in task.task_type.sampling_units
        spans = []
        for reference, start in zip(train.references, train.starts.tolist(), strict=True):
            cuts = (
                find_chunk_starts(reference.frame_count, task.frames.resolution) if can_cut else []
            )
            spans += [
                (start + a, start + b) for a, b in pairwise([0, *cuts, reference.frame_count])
            ]
        self.spans, self.item_count = torch.tensor(spans, device=features.device), len(spans)
        mean_frames = sum(end - start for start, end in spans) / len(spans)
        # A power of two divides among devices.
        self.batch_size = 2 ** max(0, round(math.log2(spec.batch_frames / mean_frames)))

    def select_rows(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        starts, ends = (bounds[indices, None] for bounds in self.spans.T)
        speeds = self.augmenter.draw_speeds(len(indices))
        length = int(((ends - starts) / speeds).ceil().max())
        offsets = speeds * torch.arange(length, device=indices.device)
        return starts + offsets.long(), starts, ends - 1

    def reorder_segments(
        self, inputs: Tensor, mask: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Move only the valid frames, so that padding stays at the end."""
        reordered = self.augmenter.reorder_segments(inputs[mask][None], targets[mask][None])
        inputs[mask], targets[mask] = (values[0] for values in reordered)
        return inputs, targets


DATASET_CLASSES: dict[SamplingUnit, type[TrainingDataset]] = {
    "frame": FrameDataset,
    "chunk": ChunkDataset,
    "utterance": UtteranceDataset,
}
