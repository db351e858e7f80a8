"""The network on complete utterances: for validation in each epoch, and for the final scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from mtlspeech.corpora.corpus import Split
from mtlspeech.features.frames import group_by_padded_size
from mtlspeech.models.network import Network
from mtlspeech.tasks.base import Array, Reference, ScoredOutputs
from mtlspeech.tasks.data import Task
from mtlspeech.utils.devices import move_to_cpu, reserve_device

CPU_PADDED_FRAMES, GPU_PADDED_FRAMES = 1 << 12, 1 << 17  # in one batch


class EvaluationBatch:
    """Utterances with their features. It is no collection, so Lightning does not traverse it."""

    def __init__(
        self, references: Sequence[Reference], features: Tensor, energies: Tensor, context: int
    ) -> None:
        """`features` and `energies` hold each utterance's frames and context, end to end."""
        self.references, self.context = references, context
        self.features, self.energies = features, energies

    def compute_logits(self, network: Network, task: str) -> tuple[list[Tensor], list[Tensor]]:
        """Return each utterance's logits and energies, in full precision as `predict` does."""
        device = network.get_head(task).mean.device
        lengths = [reference.frame_count + 2 * self.context for reference in self.references]
        with reserve_device(device):
            logits = network.compute_logits(self.features.to(device).split(lengths), task)
        energies = self.energies.to(device).split(lengths)
        return logits, [clip[self.context : len(clip) - self.context] for clip in energies]


@dataclass
class EvaluationDataset(Dataset[EvaluationBatch]):
    """A split in order. `shard` selects one process's utterances of each batch, perhaps none."""

    task: Task
    split: Split
    features: Tensor
    context: int
    batch_frames: int
    shard: slice

    def __post_init__(self) -> None:
        frame_counts = [r.frame_count for r in self.task.splits[self.split].references]
        self.groups = group_by_padded_size(frame_counts, self.batch_frames)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> EvaluationBatch:
        data, group = self.task.splits[self.split], self.groups[index]
        references, starts = data.references[group][self.shard], data.starts[group][self.shard]
        rows = [np.empty(0, np.int64)]
        for reference, start in zip(references, starts.tolist(), strict=True):
            frames = np.arange(-self.context, reference.frame_count + self.context)
            rows.append(start + np.minimum(np.maximum(frames, 0), reference.frame_count - 1))
        indices = torch.from_numpy(np.concatenate(rows)).to(self.features.device)
        features = self.features.index_select(0, indices)
        energies = self.task.frames.frontend.compute_energy(features)
        return EvaluationBatch(references, features, energies, self.context)


def score_task(
    task: Task, network: Network, datasets: Iterable[EvaluationDataset]
) -> dict[Split, ScoredOutputs]:
    """Fit the task type's decoder on the validation split, and then score each dataset."""
    task_type, clips = task.task_type, {}
    for dataset in datasets:
        batches = (dataset[index] for index in range(len(dataset)))
        results = [map(move_to_cpu, batch.compute_logits(network, task.name)) for batch in batches]
        clips[dataset.split] = [list(chain(*column)) for column in zip(*results, strict=True)]

    def compute_outputs(split: Split) -> list[Array]:
        return [output.numpy() for output in task_type.compute_outputs(*clips[split])]

    train, validation = task.splits["train"].references, task.splits["validation"].references
    task_type.fit_decoder(train, validation, compute_outputs("validation"))
    scored = {}
    for split in clips:
        references, outputs = task.splits[split].references, compute_outputs(split)
        scored[split] = task_type.score_outputs(references, outputs)
        scored[split].scores.update(task_type.compute_diagnostics(references, outputs))
    return scored
