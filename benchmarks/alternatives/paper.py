"""The paper's features, shared network and training loop, in plain PyTorch and torchaudio.

The scripts that use this module are timed with their imports, so it imports no part of mtlspeech.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile
import soxr
import torch
import torchaudio
from torch import Tensor, nn

if TYPE_CHECKING:
    from mtlspeech.config import TrainConfig
    from mtlspeech.tasks.data import Task

SAMPLE_RATE = 16_000
BAND_COUNT = 42
FRAME_SIZE = 3 * BAND_COUNT
LEARNING_RATE = 1e-3
INFERENCE_BATCH_FRAMES = 4096


def read_waveform(path: Path) -> Tensor:
    """Return mono `[samples]`. soxr is faster than torchaudio's resampler, and uses less memory."""
    samples, rate = soundfile.read(path, dtype="float32")
    if samples.ndim > 1:
        samples = sum(samples.T) / samples.shape[1]
    if rate != SAMPLE_RATE:
        samples = soxr.resample(samples, rate, SAMPLE_RATE)
    return torch.from_numpy(samples)


def compute_sliced_deltas(values: Tensor) -> Tensor:
    """Return the deltas of `[bands, frames]`, faster than torchaudio's convolution does."""
    padded = nn.functional.pad(values, (2, 2), "replicate")
    return (padded[:, 3:-1] - padded[:, 1:-3] + 2 * (padded[:, 4:] - padded[:, :-4])) / 10


class Mspec(nn.Module):
    """Maps `[samples]` to `[frames, FRAME_SIZE]`: log-mel energies and two orders of deltas."""

    def __init__(
        self,
        window_ms: int,
        hop_ms: int,
        compute_deltas: Callable[[Tensor], Tensor] = compute_sliced_deltas,
    ) -> None:
        super().__init__()
        self.compute_deltas = compute_deltas
        window, hop = window_ms * SAMPLE_RATE // 1000, hop_ms * SAMPLE_RATE // 1000
        fft_size = 1 << (window - 1).bit_length()
        self.padding = (fft_size - window) // 2  # aligns the frames with mtlspeech's
        self.mel = torchaudio.transforms.MelSpectrogram(
            SAMPLE_RATE, fft_size, window, hop, n_mels=BAND_COUNT, center=False
        )

    def forward(self, waveform: Tensor) -> Tensor:
        padded = nn.functional.pad(waveform, (self.padding, self.padding))
        log_mel = self.mel(padded).clamp_min(1e-8).log()
        deltas = self.compute_deltas(log_mel)
        return torch.cat([log_mel, deltas, self.compute_deltas(deltas)]).T


class PaperNetwork(nn.Module):
    """A ReLU trunk with a linear head for each task. `widths` starts with the input size."""

    def __init__(
        self,
        widths: Sequence[int],
        class_counts: Mapping[str, int],
        dropout: float,
        without_dropout: Container[str] = (),
    ) -> None:
        super().__init__()
        self.dropout, self.without_dropout = nn.Dropout(dropout), without_dropout
        self.trunk = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.heads = nn.ModuleDict(
            {task: nn.Linear(widths[-1], count) for task, count in class_counts.items()}
        )
        for layer in (*self.trunk, *self.heads.values()):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)

    def forward(self, activations: Tensor, task: str) -> Tensor:
        for layer in self.trunk:
            activations = layer(activations).relu()
            if task not in self.without_dropout:
                activations = self.dropout(activations)
        return self.heads[task](activations)


def build_paper_network(tasks: Sequence["Task"], config: "TrainConfig") -> PaperNetwork:
    widths = [config.feat.frame_size, *config.net.hidden]
    class_counts = {task.name: len(task.task_type.classes) for task in tasks}
    return PaperNetwork(widths, class_counts, config.dropout, config.net.without_dropout)


def get_frame_labels(task: "Task", split: str) -> np.ndarray:
    """Return the class index of each of the split's `labelled_rows`."""
    references = task.splits[split].references
    targets = np.concatenate([reference.targets for reference in references])
    if task.task_type.has_frame_targets:
        return targets[targets >= 0]  # IGNORE_INDEX is negative
    return targets.repeat([reference.frame_count for reference in references])


def load_normalized_frames(task: "Task", split: str) -> tuple[Tensor, Tensor]:
    """Return a split's `[frames, frame_size]` inputs in memory, and their `[frames]` labels."""
    mean, std = task.mean_and_std
    frames = (task.frames.values[task.splits[split].labelled_rows] - mean) / std
    return torch.from_numpy(frames).float(), torch.from_numpy(get_frame_labels(task, split))


def iterate_plain_steps(
    network: PaperNetwork, tasks: Sequence["Task"], config: "TrainConfig", device: str
) -> Iterator[None]:
    """Train indefinitely with all frames on `device`, and yield after one update of each task."""
    optimizer = torch.optim.Adam(network.to(device).parameters(), LEARNING_RATE)
    batches = {t.name: _iterate_batches(t, config.tasks[t.name].batch_size, device) for t in tasks}
    while True:
        for name, task_batches in batches.items():
            frames, labels = next(task_batches)
            loss = nn.functional.cross_entropy(network(frames, name), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield


def _iterate_batches(task: "Task", batch_size: int, device: str) -> Iterator[tuple[Tensor, Tensor]]:
    frames, labels = (values.to(device) for values in load_normalized_frames(task, "train"))
    order = torch.empty(0, dtype=torch.int64, device=device)
    while True:
        while len(order) < batch_size:
            order = torch.cat([order, torch.randperm(len(frames), device=device)])
        indices, order = order[:batch_size], order[batch_size:]
        yield frames[indices], labels[indices]
