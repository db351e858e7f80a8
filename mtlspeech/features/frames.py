"""Frame timing, the features of a corpus in one array, and frame labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.corpora.corpus import Segment
from mtlspeech.features.base import Frontend

Indices = NDArray[np.int64]
Milliseconds = Annotated[int, Field(ge=1, le=1000)]
IGNORE_INDEX = -1
SAMPLES_PER_MS = SAMPLE_RATE // 1000
MAX_BLOCK_VALUES = 1 << 18  # bounds the memory of a pass over memory-mapped features
MIN_VARIANCE = 1e-10


class Resolution(BaseModel, extra="forbid", frozen=True):
    """Frame timing without padding: frame i covers the samples `[i * hop, i * hop + window)`."""

    window_ms: Milliseconds
    hop_ms: Milliseconds

    @property
    def window(self) -> int:
        """The window length in samples."""
        return self.window_ms * SAMPLES_PER_MS

    @property
    def hop(self) -> int:
        """The hop length in samples."""
        return self.hop_ms * SAMPLES_PER_MS

    @property
    def fft_size(self) -> int:
        """The smallest power of two that is at least `window`."""
        return 1 << (self.window - 1).bit_length()

    def get_frame_centers(self, frame_count: int) -> Indices:
        """Return the sample index at the center of each frame's window, `[frame_count]`."""
        return np.arange(frame_count, dtype=np.int64) * self.hop + self.window // 2


@dataclass(frozen=True)
class Frames:
    """The concatenated features of a sequence of utterances."""

    values: NDArray[np.floating]
    """`[frames, frontend.frame_size]`."""
    offsets: Indices
    """`[utterances + 1]`. Utterance i is `values[offsets[i] : offsets[i + 1]]`."""
    frontend: Frontend
    resolution: Resolution

    @classmethod
    def map_file(
        cls, path: Path, offsets: Indices, frontend: Frontend, resolution: Resolution
    ) -> Self:
        """Memory-map `values` from the raw array at `path`."""
        shape = (offsets[-1], frontend.frame_size)
        # Copy-on-write, because torch requires a writable array. Nothing writes to it.
        values = np.memmap(path, frontend.storage_dtype, mode="c", shape=shape)
        return cls(values, offsets, frontend, resolution)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path instead of the values, so that another process maps the same file."""
        path = cast(np.memmap, self.values).filename
        return Frames.map_file, (path, self.offsets, self.frontend, self.resolution)

    def compute_mean_and_std(
        self, rows: Indices
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the statistics `[frame_size]` of `values[rows]`. A constant column has std 1."""
        frame_size = self.values.shape[1]
        sums, squared_sums = np.zeros((2, frame_size))
        block_size = MAX_BLOCK_VALUES // frame_size + 1
        for start in range(0, len(rows), block_size):
            block = self.values[rows[start : start + block_size]].astype(np.float64)
            sums += block.sum(axis=0)
            squared_sums += np.einsum("ij,ij->j", block, block)
        mean = sums / len(rows)
        variance = squared_sums / len(rows) - mean**2
        return mean, np.sqrt(np.where(variance > MIN_VARIANCE, variance, 1))


def label_frames(
    segments: Sequence[Segment], frame_centers: Indices, class_indices: Mapping[str, int]
) -> Indices:
    """Return the class index of the segment at each of `frame_centers`, which are in samples.

    A frame in a gap, an overlap or an unlabeled segment gets `IGNORE_INDEX`.
    """
    times = np.array([[start for start, _, _ in segments], [end for _, end, _ in segments]])
    start_frames, end_frames = np.searchsorted(frame_centers, np.round(times * SAMPLE_RATE))

    def sum_covering_segments(segment_values: Sequence[int]) -> Indices:
        increments = np.bincount(start_frames, segment_values, len(frame_centers) + 1)
        decrements = np.bincount(end_frames, segment_values, len(frame_centers) + 1)
        return np.cumsum(increments - decrements, dtype=np.int64)[:-1]

    labels = [IGNORE_INDEX if label is None else class_indices[label] for _, _, label in segments]
    segment_counts = sum_covering_segments([1] * len(segments))
    return np.where(segment_counts == 1, sum_covering_segments(labels), IGNORE_INDEX)


def group_by_padded_size(frame_counts: Sequence[int], max_frames: int) -> list[slice]:
    """Return runs of consecutive clips that fill at most `max_frames` when padded to one length.

    A longer clip is a run of its own.
    """
    starts, longest = [0], 0
    for index, frame_count in enumerate(frame_counts):
        longest = max(longest, frame_count)
        if index > starts[-1] and longest * (index + 1 - starts[-1]) > max_frames:
            starts.append(index)
            longest = frame_count
    return [slice(*bounds) for bounds in pairwise([*starts, len(frame_counts)])]
