"""The paper's training in stock Lightning, written as its tutorials recommend."""

from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks.alternatives.paper import LEARNING_RATE, PaperNetwork, load_normalized_frames
from mtlspeech.config import TrainConfig
from mtlspeech.tasks.data import Task


class StockModule(LightningModule):
    def __init__(self, network: PaperNetwork) -> None:
        super().__init__()
        self.automatic_optimization, self.network = False, network

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def training_step(self, batches: dict[str, tuple[Tensor, Tensor]]) -> None:
        optimizer = self.optimizers()
        for task, (frames, labels) in batches.items():
            loss = nn.functional.cross_entropy(self.network(frames, task), labels)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()


def build_stock_loaders(
    tasks: Sequence[Task], config: TrainConfig, step_count: int
) -> dict[str, DataLoader]:
    """Return each task's loader of `step_count` batches, over normalized frames in memory."""
    loaders = {}
    for task in tasks:
        dataset = TensorDataset(*load_normalized_frames(task, "train"))
        batch_size = config.tasks[task.name].batch_size
        sampler = RandomSampler(dataset, num_samples=step_count * batch_size)
        loaders[task.name] = DataLoader(dataset, batch_size, sampler=sampler)
    return loaders
