"""A LightningDataModule for each task, and the one that zips them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

from mtlspeech.corpora.corpus import Split
from mtlspeech.errors import InputError
from mtlspeech.tasks.data import Task
from mtlspeech.training.cuda_graphs import CudaGraphStrategy
from mtlspeech.training.datasets import DATASET_CLASSES, Batch, BatchSpec, Selection
from mtlspeech.training.validation import (
    CPU_PADDED_FRAMES,
    GPU_PADDED_FRAMES,
    EvaluationBatch,
    EvaluationDataset,
)

NO_SHARDING = slice(None)


class ShuffledStream(Sampler[Selection]):
    """Shuffled passes over the items, end to end. An epoch continues where the previous one ended.

    The order depends only on the seed and the epoch, so all networks see the same batches, and
    resuming is exact. Each process takes its `shard` of every batch.
    """

    def __init__(
        self,
        item_count: int,
        batch_size: int,
        batch_count: int,
        seed: Sequence[int],
        device: torch.device,
        shard: slice = NO_SHARDING,
    ) -> None:
        self.item_count, self.batch_size, self.batch_count = item_count, batch_size, batch_count
        self.seed, self.device, self.shard = seed, device, shard
        self.epoch = 0
        self._permutations: dict[int, Tensor] = {}

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Selection]:
        length = self.batch_count * self.batch_size
        first_pass, start = divmod(self.epoch * length, self.item_count)
        passes = range(first_pass, first_pass + math.ceil((start + length) / self.item_count))
        self._permutations = {index: self._get_permutation(index) for index in passes}
        order = torch.cat(list(self._permutations.values()))[start : start + length]
        for step, indices in enumerate(order.view(self.batch_count, -1)[:, self.shard]):
            yield Selection(indices, [*self.seed, self.epoch, step, self.shard.start or 0])

    def _get_permutation(self, pass_index: int) -> Tensor:
        if pass_index in self._permutations:  # a pass can span several epochs
            return self._permutations[pass_index]
        generator = np.random.default_rng([*self.seed, pass_index])
        return torch.from_numpy(generator.permutation(self.item_count)).to(self.device)


class TaskDataModule(LightningDataModule):
    """One task's batches. A training step receives `accumulation` of them."""

    def __init__(
        self,
        task: Task,
        spec: BatchSpec,
        evaluation_context: int,
        step_count: int,
        accumulation: int,
        seed: int,
        max_memory_fraction: float,
    ) -> None:
        super().__init__()
        self.task, self.spec, self.evaluation_context = task, spec, evaluation_context
        self.step_count, self.accumulation, self.seed = step_count, accumulation, seed
        self.max_memory_fraction = max_memory_fraction
        self._device_features: Tensor | None = None

    @property
    def features(self) -> Tensor:
        if self._device_features is None:  # not stored, or DDP would copy the mapped file
            return torch.from_numpy(self.task.frames.values)
        return self._device_features

    def move_features_to_device(self, device: torch.device) -> None:
        """Keep the features on a GPU if they fit in `max_memory_fraction` of its memory.

        Free memory is no criterion, since the features' device selects the random generator.
        """
        if device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(device).total_memory
            if self.features.nbytes < self.max_memory_fraction * total_bytes:
                self._device_features = self.features.to(device)

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer, unit = cast(Trainer, self.trainer), self.task.options.sampling_unit
        dataset = DATASET_CLASSES[unit](self.task, self.features, self.spec)
        if dataset.batch_size % trainer.world_size:
            raise InputError(
                f"{self.task.name}.batch_size={self.spec.batch_frames}: gives "
                f"{dataset.batch_size} {unit}s, which should divide among "
                f"{trainer.world_size} devices"
            )
        if isinstance(trainer.strategy, CudaGraphStrategy):
            dataset.enable_cuda_graph()
        sampler = ShuffledStream(
            dataset.item_count,
            dataset.batch_size,
            self.step_count * self.accumulation,
            [self.seed, zlib.crc32(self.task.name.encode())],
            self.features.device,
            _get_shard(trainer),
        )
        return DataLoader(dataset, self.accumulation, sampler=sampler, collate_fn=list)

    def val_dataloader(self) -> DataLoader[EvaluationBatch]:
        trainer = cast(Trainer, self.trainer)
        dataset = self.build_evaluation_dataset("validation", _get_shard(trainer))
        return DataLoader(dataset, batch_size=None)

    def build_evaluation_dataset(
        self, split: Split, shard: slice = NO_SHARDING
    ) -> EvaluationDataset:
        # `limit_val_batches` must select the same utterances on every device.
        is_limited = self.trainer is not None and repr(self.trainer.limit_val_batches) != "1.0"
        batch_frames = (
            CPU_PADDED_FRAMES if self.features.is_cpu or is_limited else GPU_PADDED_FRAMES
        )
        return EvaluationDataset(
            self.task, split, self.features, self.evaluation_context, batch_frames, shard
        )


class CombinedDataModule(LightningDataModule):
    """A training step receives batches of every task. Validation takes the tasks in turn."""

    def __init__(self, modules: Sequence[TaskDataModule]) -> None:
        super().__init__()
        self.modules = modules

    def setup(self, stage: str) -> None:
        trainer = cast(Trainer, self.trainer)
        for module in self.modules:
            module.trainer = trainer
            module.move_features_to_device(trainer.strategy.root_device)

    def train_dataloader(self) -> CombinedLoader:
        loaders = {module.task.name: module.train_dataloader() for module in self.modules}
        return CombinedLoader(loaders, mode="min_size")

    def val_dataloader(self) -> list[DataLoader[EvaluationBatch]]:
        return [module.val_dataloader() for module in self.modules]


def _get_shard(trainer: Trainer) -> slice:
    return slice(trainer.global_rank, None, trainer.world_size)
