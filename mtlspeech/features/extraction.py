"""Feature extraction for training, prediction and export: the extractor, chunking and batching."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from mtlspeech.corpora.audio import SAMPLE_RATE, Samples
from mtlspeech.corpora.corpus import Seconds
from mtlspeech.features.frames import Resolution
from mtlspeech.utils.devices import CPU, reserve_device

CHUNK_SECONDS: Seconds = 40
GPU_BATCH_SECONDS: Seconds = 600
GPU_SECONDS_PER_GIGABYTE = 15  # wav2vec 2.0's first layer takes 7 MB for each second
UNPADDED_DEVICE_TYPES = ("cpu",)  # where padding costs more than the calls that it saves

Output = TypeVar("Output")


class Extractor(nn.Module):
    """Computes a frontend's features at several resolutions. A subclass defines `forward`.

    `receptive_field` is how many samples before or after its start can affect a frame.
    """

    def __init__(self, resolutions: Sequence[Resolution], receptive_field: int) -> None:
        super().__init__()
        self.resolutions, self.receptive_field = resolutions, receptive_field

    def forward(self, waveforms: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Map 16 kHz `[samples]` clips to `[frames, frame_size]`, by resolution and then by clip.

        The number of frames is given by `count_frames`.
        """
        raise NotImplementedError


class AudioChunk(NamedTuple):
    """The part `samples[start:end]` of a recording, with the surrounding audio as context."""

    samples: Samples
    start: int
    end: int

    @property
    def duration(self) -> Seconds:
        """The length of `samples`, including the context."""
        return len(self.samples) / SAMPLE_RATE

    def select_frames(self, frames: Tensor, hop: int, context: int = 0) -> Tensor:
        """Return the `frames` of `samples` that start in `[start, end)`, and `context` more."""
        return pad_context(frames, context)[self.start // hop : self.end // hop + 2 * context]


class Chunker:
    """Splits recordings into overlapping chunks, and extracts their features on `device`.

    The overlap covers the extractor's receptive field and `context` frames in each direction.
    Chunks start at multiples of every resolution's hop and of `other_hop`, in samples.
    """

    def __init__(
        self,
        extractor: Extractor,
        context: int = 0,
        other_hop: int = 1,
        device: torch.device = CPU,
    ) -> None:
        self.extractor, self.context, self.device = extractor.to(device), context, device
        self.batch_seconds = _select_batch_seconds(device)
        """How much audio a caller should pass to one `extract_frames` call."""
        self.hops = [resolution.hop for resolution in extractor.resolutions]
        alignment = math.lcm(*self.hops, other_hop)
        min_margin = max(extractor.receptive_field + context * max(self.hops), 2 * other_hop)
        self.margin = alignment * math.ceil(min_margin / alignment)
        chunk_length = alignment * math.ceil(CHUNK_SECONDS * SAMPLE_RATE / alignment)
        self.chunk_length = max(self.margin, chunk_length)

    def iterate_chunks(self, blocks: Iterable[Samples]) -> Iterator[AudioChunk]:
        """Yield the chunks of one recording, which arrives as consecutive `blocks`."""
        # Gain is normalized per chunk, so a short remainder is left in the last chunk.
        min_remainder = max(self.margin, self.chunk_length // 2)
        buffer, start = np.empty(0, np.float32), 0
        for block in blocks:
            buffer = np.concatenate([buffer, block]) if len(buffer) else block
            while len(buffer) >= (end := start + self.chunk_length) + min_remainder:
                yield AudioChunk(buffer[: end + self.margin], start, end)
                buffer, start = buffer[end - self.margin :], self.margin
        yield AudioChunk(buffer, start, len(buffer) + self.margin)

    def move_waveforms(self, chunks: Sequence[AudioChunk]) -> Sequence[Tensor]:
        """Return each chunk's `[samples]` on `device`, with at most one transfer."""
        if self.device.type == "cpu":
            return [torch.from_numpy(chunk.samples) for chunk in chunks]
        samples = torch.from_numpy(np.concatenate([chunk.samples for chunk in chunks]))
        lengths = [len(chunk.samples) for chunk in chunks]
        return samples.to(self.device, non_blocking=True).split_with_sizes(lengths)

    @torch.no_grad()
    def extract_frames(self, chunks: Sequence[AudioChunk]) -> list[list[Tensor]]:
        """Return `[frames + 2 * context, frame_size]` on `device`, by resolution and then by chunk.

        Several threads may call this at once.
        """
        waveforms = self.move_waveforms(chunks)
        with reserve_device(self.device):
            features = self.extractor(waveforms)
        return [
            [
                chunk.select_frames(frames, hop, self.context)
                for chunk, frames in zip(chunks, chunk_frames, strict=True)
            ]
            for chunk_frames, hop in zip(features, self.hops, strict=True)
        ]


def _select_batch_seconds(device: torch.device) -> Seconds:
    if device.type != "cuda":
        return CHUNK_SECONDS
    gigabytes: float = torch.cuda.get_device_properties(device).total_memory / 1e9
    return max(CHUNK_SECONDS, min(GPU_BATCH_SECONDS, GPU_SECONDS_PER_GIGABYTE * gigabytes))


class PaddedBatch(NamedTuple):
    """Clips that are zero-padded to the length of the longest."""

    waveforms: Tensor
    """`[clips, samples]`."""
    lengths: list[int]

    def build_length_tensor(self) -> Tensor:
        """Return `lengths` as `[clips]` on the device, without waiting for the device."""
        return torch.tensor(self.lengths).to(self.waveforms.device, non_blocking=True)


def map_padded_batches(
    process_batch: Callable[[PaddedBatch], Iterable[Output]],
    waveforms: Sequence[Tensor],
    get_bucket: Callable[[int], Hashable],
) -> list[Output]:
    """Return one output of `process_batch` for each `[samples]` clip, in the order of `waveforms`.

    On a GPU, clips with equal `get_bucket(length)` form a batch. On a CPU each clip is a batch.
    """
    is_unpadded = waveforms[0].device.type in UNPADDED_DEVICE_TYPES
    buckets: dict[Hashable, list[int]] = defaultdict(list)
    for index, waveform in enumerate(waveforms):
        buckets[index if is_unpadded else get_bucket(waveform.shape[0])].append(index)
    outputs: dict[int, Output] = {}
    for indices in buckets.values():
        clips = [waveforms[index] for index in indices]
        padded = clips[0][None] if len(clips) == 1 else nn.utils.rnn.pad_sequence(clips, True)
        batch = PaddedBatch(padded, [clip.shape[0] for clip in clips])
        outputs.update(zip(indices, process_batch(batch), strict=True))
    return [outputs[index] for index in range(len(waveforms))]


def fill_padding(values: Tensor, is_padding: Tensor | None, fill_value: float) -> Tensor:
    """Return `values.masked_fill(is_padding, fill_value)`. None means that nothing is padded."""
    return values if is_padding is None else values.masked_fill(is_padding, fill_value)


def count_frames(sample_count: int, resolution: Resolution) -> int:
    """Return the number of frames in a clip, at least 1. `sample_count` may be symbolic."""
    padded_count = cast(int, torch.sym_max(sample_count, resolution.window))
    return (padded_count - resolution.window) // resolution.hop + 1


def pad_to_length(waveforms: Tensor, min_length: int) -> Tensor:
    """Append zeros to `[..., samples]` if `samples` is less than `min_length`."""
    padding = cast(int, torch.sym_max(0, min_length - waveforms.shape[-1]))
    if torch.compiler.is_exporting() or padding:  # an exported graph cannot branch on the length
        return nn.functional.pad(waveforms, (0, padding))
    return waveforms


def pad_context(frames: Tensor, context: int) -> Tensor:
    """Repeat the first and the last row of `[frames, features]`, `context` more times each."""
    if not context:
        return frames
    return torch.cat([frames[:1].expand(context, -1), frames, frames[-1:].expand(context, -1)])
