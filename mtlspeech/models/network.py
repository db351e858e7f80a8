"""A trunk that tasks share, and a head for each task."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from mtlspeech.features.extraction import CHUNK_SECONDS, count_frames
from mtlspeech.features.frames import Resolution
from mtlspeech.kernels import Linear
from mtlspeech.models.card import ModelCard, NetworkCard, TaskCard
from mtlspeech.models.trunks.base import Trunk, TrunkSpec, get_trunk_class
from mtlspeech.models.trunks.dense import HiddenLayers

# On a CPU, larger batches are no faster, and fragment the heap at the default widths.
CPU_BATCH_FRAMES, GPU_BATCH_FRAMES = 2048, 32_768


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(end_dim=-2)).view_as(input)


class TaskHead(nn.Module):
    """One task's parameters: its input normalization, adapter, batch norms and output layers."""

    mean: Tensor
    std: Tensor

    def __init__(self, card: TaskCard, trunk: Trunk, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.dropout, self.resolution = card.dropout, card.task_type.resolution
        mean, std = (torch.tensor(values, device="cpu") for _, values in card.normalisation)
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)
        self.mix = card.feature.build_adapter()
        self.norms = nn.ModuleList(map(ChannelsLastBatchNorm, trunk.norm_sizes))
        self.hidden = HiddenLayers(sizes := [trunk.output_size, *hidden_sizes])
        self.output = Linear(sizes[-1], len(card.task_type.output_names))


class Network(nn.Module):
    def __init__(self, model_card: ModelCard, card: NetworkCard) -> None:
        super().__init__()
        layout = model_card.frontend.layout
        spec = TrunkSpec(layout, card.hidden, card.channels, model_card.context, card.custom_trunk)
        self.tasks, self.trunk = tuple(card.tasks), get_trunk_class(card.kind).from_spec(spec)
        self.context = self.trunk.context or 0
        """The frames that a clip needs on each side, outside training."""
        # A list, since a ModuleDict rejects task names such as `type`.
        self.branches = nn.ModuleList(
            TaskHead(model_card.tasks[task], self.trunk, card.head_hidden) for task in self.tasks
        )

    def get_head(self, task: str) -> TaskHead:
        return cast(TaskHead, self.branches[self.tasks.index(task)])

    def forward(self, features: Tensor, task: str, mask: Tensor | None = None) -> Tensor:
        """Map `[batch, time + 2 * context, frame_size]` features to `[batch, time, outputs]`."""
        head = self.get_head(task)
        hidden = self.embed_features(features, task, mask)
        logits: Tensor = head.output(head.hidden.apply_layers(hidden, self._get_dropout(head)))
        return logits

    def embed_features(self, features: Tensor, task: str, mask: Tensor | None = None) -> Tensor:
        """Like `forward`, up to the trunk's `[batch, time, output_size]`."""
        head = self.get_head(task)
        inputs = head.mix((features - head.mean) / head.std)
        hidden: Tensor = self.trunk(inputs, mask, self._get_dropout(head), head.norms)
        return hidden

    def compute_logits(self, clips: Sequence[Tensor], task: str) -> list[Tensor]:
        """Map each clip's `[frames + 2 * context, frame_size]` to `[frames, outputs]`."""
        return self._map_clips(partial(self, task=task), clips, task)

    def compute_embeddings(self, clips: Sequence[Tensor], task: str) -> list[Tensor]:
        """Like `compute_logits`, up to the trunk's `[frames, output_size]`."""
        return self._map_clips(partial(self.embed_features, task=task), clips, task)

    def _get_dropout(self, head: TaskHead) -> float:
        return head.dropout if self.training else 0

    @torch.no_grad()
    def _map_clips(
        self, function: Callable[[Tensor], Tensor], clips: Sequence[Tensor], task: str
    ) -> list[Tensor]:
        if self.trunk.context is not None:
            return _map_concatenated_clips(function, clips, self.context)
        resolution = self.get_head(task).resolution
        chunks = (clip.tensor_split(find_chunk_starts(len(clip), resolution)) for clip in clips)
        return [torch.cat([function(chunk[None])[0] for chunk in clip]) for clip in chunks]


class ChunkFrames(NamedTuple):
    """The lengths at which `Chunker` cuts a long recording, in frames."""

    regular: int
    maximum: int
    """Of the last chunk, which includes a remainder of less than half a chunk of audio."""

    @classmethod
    def from_resolution(cls, resolution: Resolution) -> Self:
        regular = math.ceil(1000 * CHUNK_SECONDS / resolution.hop_ms)
        return cls(regular, regular + count_frames(regular * resolution.hop // 2, resolution) - 1)


def find_chunk_starts(frame_count: int, resolution: Resolution) -> list[int]:
    """Return the first frame of each chunk but the first.

    A trunk of unbounded context gets the same chunks in training, testing, prediction and export.
    """
    regular, maximum = ChunkFrames.from_resolution(resolution)
    return list(range(regular, frame_count - maximum + regular, regular))


def _map_concatenated_clips(
    function: Callable[[Tensor], Tensor], clips: Sequence[Tensor], context: int
) -> list[Tensor]:
    """Run on the clips end to end, in equal batches. Their context frames keep them apart."""
    frame_count = sum(map(len, clips)) - 2 * context
    batch_frames = CPU_BATCH_FRAMES if clips[0].is_cpu else GPU_BATCH_FRAMES
    batch_count = max(1, round(frame_count / batch_frames))
    size = _round_batch_size(math.ceil(frame_count / batch_count))
    frames = torch.cat([*clips, clips[-1][-1:].expand(batch_count * size - frame_count, -1)])
    batches = (frames[start : start + size + 2 * context] for start in range(0, frame_count, size))
    outputs = torch.cat([function(batch[None])[0] for batch in batches])
    offsets = accumulate(map(len, clips), initial=0)
    return [outputs[start : end - 2 * context] for start, end in pairwise(offsets)]


def _round_batch_size(frame_count: int) -> int:
    """Round up by at most a sixteenth or 15. oneDNN and cuDNN build kernels for each new size."""
    step = max(16, 2 ** frame_count.bit_length() // 32)
    return math.ceil(frame_count / step) * step
