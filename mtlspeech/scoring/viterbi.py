"""Viterbi decoding of phones with a bigram and an explicit duration model, and its tuning."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from rapidfuzz.distance import Levenshtein

from mtlspeech.features.frames import Indices
from mtlspeech.utils.runtime import get_worker_count

FloatArray = NDArray[np.float32]
Transcript = list[int]

MAX_DURATION_FRAMES = 24  # longer durations follow a geometric distribution
MIN_POSTERIOR = 1e-10
# A long recording is decoded in overlapping chunks, whose paths converge within the margin.
CHUNK_FRAMES, MARGIN_FRAMES = 2000, 200
# A batch's time step should stay in the processor's cache, and its trellis in about 100 MB.
MAX_STEP_ELEMENTS, MAX_TRELLIS_ELEMENTS = 200_000, 5_000_000
MIN_VECTORIZED_SEQUENCES = 6  # fewer are faster to trace back one by one
ROUNDING_TOLERANCE = 1.0  # between two float32 sums of a long segment's log score


class PhoneCounts(NamedTuple):
    """Statistics of the training labels. Consecutive frames of one class are one segment."""

    bigram: Indices
    """`[previous class, next class]`"""
    durations: Indices
    """`[class, frames - 1]`. The last column includes all longer segments."""
    frames: Indices
    """`[class]`"""

    @classmethod
    def from_labels(cls, labels: Indices, frame_counts: Indices, class_count: int) -> "PhoneCounts":
        """Count the concatenated `[frames]` labels of utterances of `frame_counts` frames."""
        utterance_indices = np.repeat(np.arange(len(frame_counts)), frame_counts)
        starts = find_run_starts(labels + class_count * utterance_indices)
        phones, lengths = labels[starts], np.diff(starts, append=len(labels))
        is_same_utterance = np.diff(utterance_indices[starts]) == 0
        bigram = np.zeros((class_count, class_count), np.int64)
        np.add.at(bigram, (phones[:-1][is_same_utterance], phones[1:][is_same_utterance]), 1)
        durations = np.zeros((class_count, MAX_DURATION_FRAMES), np.int64)
        np.add.at(durations, (phones, np.minimum(lengths, MAX_DURATION_FRAMES) - 1), 1)
        return cls(bigram, durations, np.bincount(labels, minlength=class_count))


class DecoderWeights(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Weights of a path's log scores, relative to 1 for each frame's log posterior."""

    bigram: float = 2
    duration: float = 2
    prior: float = 0.5
    """The exponent of the class priors by which the posteriors are divided."""
    bonus: float = 6
    """Added for each segment: a negative insertion penalty."""


@dataclass(frozen=True)
class ViterbiDecoder:
    """A hidden semi-Markov model with one state for each phone."""

    counts: PhoneCounts
    weights: DecoderWeights

    def decode(self, posteriors: Sequence[FloatArray]) -> list[Indices]:
        """Return the best path's `[frames]` classes for each `[frames, classes]` array."""
        return [paths[0] for paths in _decode_utterances([self], posteriors)]

    @cached_property
    def prior_scores(self) -> FloatArray:
        """`[class]`"""
        return _compute_log_scores(self.counts.frames + 1, self.weights.prior)

    @cached_property
    def transition_scores(self) -> FloatArray:
        """`[previous class, next class]`, smoothed with the unigram distribution."""
        unigram = self.counts.durations.sum(axis=1) + 1
        smoothed = self.counts.bigram + len(unigram) / 4 * unigram / unigram.sum()
        scores = _compute_log_scores(smoothed, self.weights.bigram) + np.float32(self.weights.bonus)
        np.fill_diagonal(scores, -np.inf)
        return scores

    @cached_property
    def rotated_transitions(self) -> FloatArray:
        """`[k, next class]`: `transition_scores` from the class `(next + k) % classes`."""
        classes = np.arange(len(self.counts.frames))
        return self.transition_scores[(classes[:, None] + classes) % len(classes), classes]

    @cached_property
    def duration_scores(self) -> FloatArray:
        """`[class, frames - 1]` up to a chunk's length, smoothed with the pooled distribution."""
        counts, weight = self.counts.durations, self.weights.duration
        pooled_counts = counts.sum(axis=0) + 1
        scores = _compute_log_scores(counts + 10 * pooled_counts / pooled_counts.sum(), weight)
        excess_frames = self.counts.frames - counts @ np.arange(1, MAX_DURATION_FRAMES + 1)
        self_loop = ((excess_frames + 5) / (excess_frames + counts[:, -1] + 6))[:, None]
        loop_counts = np.arange(CHUNK_FRAMES + 2 * MARGIN_FRAMES)
        tail = scores[:, -1:] + weight * (np.log1p(-self_loop) + loop_counts * np.log(self_loop))
        return np.hstack([scores[:, :-1], tail], dtype=np.float32)


def _compute_log_scores(counts: NDArray[np.number], weight: float) -> FloatArray:
    """Return `weight` times the log of `counts` normalized over the last axis."""
    probabilities = counts / counts.sum(axis=-1, keepdims=True)
    scores: FloatArray = (weight * np.log(probabilities)).astype(np.float32)
    return scores


class _Chunk(NamedTuple):
    posteriors: FloatArray
    """`[frames, classes]`, with margins."""
    left_margin: int
    output: Indices
    """`[decoders, frames]`, without margins: a view of the utterance's paths."""


def _decode_utterances(
    decoders: Sequence[ViterbiDecoder], posteriors: Sequence[FloatArray]
) -> list[Indices]:
    """Return `[decoders, frames]` best paths for each `[frames, classes]` array."""
    paths = [np.empty((len(decoders), len(utterance)), np.int64) for utterance in posteriors]
    chunks = [
        _Chunk(
            utterance[max(0, start - MARGIN_FRAMES) : start + CHUNK_FRAMES + MARGIN_FRAMES],
            min(start, MARGIN_FRAMES),
            output[:, start : start + CHUNK_FRAMES],
        )
        for utterance, output in zip(posteriors, paths, strict=True)
        for start in range(0, len(utterance), CHUNK_FRAMES)
    ]
    batches = list(_iterate_chunk_batches(chunks, len(decoders)))
    if len(batches) == 1:
        _decode_batch(decoders, batches[0])
    else:
        with ThreadPoolExecutor(get_worker_count()) as pool:  # numpy releases the GIL
            list(pool.map(partial(_decode_batch, decoders), batches))
    return paths


def _iterate_chunk_batches(chunks: list[_Chunk], decoder_count: int) -> Iterator[list[_Chunk]]:
    """Yield batches of chunks of similar lengths, longest first, within the size limits."""
    chunks = sorted(chunks, key=lambda chunk: len(chunk.posteriors), reverse=True)
    while chunks:
        frame_count, class_count = chunks[0].posteriors.shape
        max_width = min(  # classes times sequences
            MAX_STEP_ELEMENTS // max(class_count, MAX_DURATION_FRAMES),
            MAX_TRELLIS_ELEMENTS // frame_count,
        )
        batch_size = max(1, max_width // (class_count * decoder_count))
        yield chunks[:batch_size]
        del chunks[:batch_size]


def _decode_batch(decoders: Sequence[ViterbiDecoder], chunks: list[_Chunk]) -> None:
    """Fill each chunk's `output`. Every (chunk, decoder) pair is a sequence of one trellis."""
    trellis = _Trellis(list(decoders) * len(chunks), _compute_emissions(decoders, chunks))
    lengths = np.array([len(chunk.posteriors) for chunk in chunks]).repeat(len(decoders))
    paths = trellis.trace_paths(lengths).reshape(len(chunks), len(decoders), -1)
    for chunk, chunk_paths in zip(chunks, paths, strict=True):
        chunk.output[:] = chunk_paths[:, chunk.left_margin :][:, : chunk.output.shape[1]]


def _compute_emissions(decoders: Sequence[ViterbiDecoder], chunks: list[_Chunk]) -> FloatArray:
    """Return `[time, class, chunks * decoders]` emission scores. The first chunk is the longest."""
    frame_count, class_count = chunks[0].posteriors.shape
    log_posteriors = np.zeros((frame_count, len(chunks), 1, class_count), np.float32)
    for index, chunk in enumerate(chunks):
        floored = np.maximum(chunk.posteriors, MIN_POSTERIOR)
        log_posteriors[: len(floored), index, 0] = np.log(floored)
    emissions = log_posteriors - np.array([decoder.prior_scores for decoder in decoders])
    return cast(FloatArray, emissions.reshape(frame_count, -1, class_count).mT)


class _Trellis:
    """Viterbi scores, `[time, class, sequence]`, of a batch with one decoder for each sequence.

    With `cumulative[t]` the sum of the first t frames' emission scores, a segment from s to t
    emits `cumulative[t] - cumulative[s]`. The best scores of a partial path are:

    - `entry_scores[s]`: on starting a segment at s, minus `cumulative[s]`;
    - `exit_scores[t]`: on ending a segment at t;
    - `long_scores[t]`: the same for `MAX_DURATION_FRAMES` or more frames, minus `cumulative[t]`.
    """

    def __init__(self, decoders: Sequence[ViterbiDecoder], emissions: FloatArray) -> None:
        self.decoders = decoders
        self.transitions = _stack_tables([decoder.transition_scores for decoder in decoders])
        durations = _stack_tables(
            [decoder.duration_scores[:, MAX_DURATION_FRAMES::-1].T for decoder in decoders]
        )
        self.self_loops = durations[0] - durations[1]
        self.durations = durations[1:]  # longest first, like the starts in a window

        shape = len(emissions) + 1, *emissions.shape[1:]
        padded = np.empty((MAX_DURATION_FRAMES + shape[0], *shape[1:]), np.float32)
        self.entry_scores = padded[MAX_DURATION_FRAMES:]
        self.entry_windows = _build_windows(padded, MAX_DURATION_FRAMES)  # [t] ends before t
        self.exit_scores, self.long_scores = np.empty((2, *shape), np.float32)
        self.entry_scores[0] = self.exit_scores[0] = 0
        padded[:MAX_DURATION_FRAMES] = -np.inf
        self._compute_scores(emissions)

    def _compute_scores(self, emissions: FloatArray) -> None:
        # Every rotation of the exit scores is a contiguous window of two copies of them. numpy
        # adds those to the transitions much faster than it broadcasts along a short axis.
        transitions = _stack_tables([decoder.rotated_transitions for decoder in self.decoders])
        class_count = len(transitions)
        exit_copies = np.empty((2, *emissions.shape[1:]), np.float32)
        rotated_exits = _build_windows(exit_copies.reshape(2 * class_count, -1), class_count)[:-1]

        by_duration, by_previous = np.empty_like(self.durations), np.empty_like(transitions)
        cumulative, longest = np.zeros(emissions.shape[1:], np.float32), by_duration[0]
        extended = np.full_like(longest, -np.inf)  # the best long segment, one frame longer
        for time, emission in enumerate(emissions, start=1):
            cumulative += emission
            np.add(self.entry_windows[time], self.durations, out=by_duration)
            self.long_scores[time] = np.maximum(longest, extended, out=longest)
            np.add(longest, self.self_loops, out=extended)
            best_scores = np.maximum.reduce(by_duration)
            exit_copies[:] = np.add(best_scores, cumulative, out=self.exit_scores[time])
            np.add(rotated_exits, transitions, out=by_previous)
            np.subtract(np.maximum.reduce(by_previous), cumulative, out=self.entry_scores[time])

    def trace_paths(self, lengths: Indices) -> Indices:
        """Return `[sequence, time]` classes of the best paths that end at `lengths`.

        Recomputing each choice once per segment is cheaper than storing one for every frame.
        """
        labels = np.full((len(lengths), lengths.max()), -1)  # set where a segment starts
        sequences, ends = np.arange(len(lengths)), lengths
        phones = self.exit_scores[ends, :, sequences].argmax(axis=1)
        while len(sequences) >= MIN_VECTORIZED_SEQUENCES:
            starts = self._find_starts(sequences, phones, ends)
            labels[sequences, starts] = phones
            is_active = starts > 0
            sequences, phones, ends = sequences[is_active], phones[is_active], starts[is_active]
            phones = self._find_previous_phones(sequences, phones, ends)
        for sequence, phone, end in zip(sequences.tolist(), phones, ends.tolist(), strict=True):
            while end:
                end = self._find_start(sequence, phone, end)
                labels[sequence, end] = phone
                phone = self._find_previous_phones(sequence, phone, end)
        is_start = labels >= 0
        paths: Indices = labels[is_start][is_start.cumsum() - 1]
        return paths.reshape(labels.shape)

    def _find_start(self, sequence: int, phone: int, end: int) -> int:
        """Return the best start of a segment of `phone` that ends at `end`."""
        durations = self.decoders[sequence].duration_scores[phone, end - 1 :: -1]
        return int((self.entry_scores[:end, phone, sequence] + durations).argmax())

    def _find_starts(self, sequences: Indices, phones: Indices, ends: Indices) -> Indices:
        """Vectorize `_find_start`, which is only called where a long segment may be the best."""
        windows = self.entry_windows[ends, :, phones, sequences]
        scores = windows + self.durations[:, phones, sequences].T
        starts: Indices = ends - MAX_DURATION_FRAMES + scores.argmax(axis=1)
        long_scores = self.long_scores[ends, phones, sequences]
        is_short = scores.max(axis=1) > long_scores + ROUNDING_TOLERANCE
        for index in np.flatnonzero(~is_short):
            starts[index] = self._find_start(sequences[index], phones[index], ends[index])
        return starts

    def _find_previous_phones(
        self, sequences: Indices | int, phones: Indices | int, starts: Indices | int
    ) -> Indices:
        """Return the best predecessor of each segment of `phones` that starts at `starts`."""
        scores = self.exit_scores[starts, :, sequences] + self.transitions[:, phones, sequences].T
        previous_phones: Indices = scores.argmax(axis=-1)
        return previous_phones


def _stack_tables(tables: list[FloatArray]) -> FloatArray:
    """Stack matrices along a new last axis of a contiguous array."""
    return np.array(tables).transpose(1, 2, 0).copy()


def _build_windows(array: FloatArray, size: int) -> FloatArray:
    """Return a view in which item i is `array[i : i + size]`."""
    shape = len(array) - size + 1, size, *array.shape[1:]
    return np.ndarray(shape, array.dtype, array, strides=(array.strides[0], *array.strides))


PER_CONVENTION = (
    "Kaldi: substitutions, deletions and insertions over the reference phones of the whole split; "
    "sil is a token, neighbouring ones in the reference are not merged, and masked ones (q) are "
    "removed"
)
MAX_TUNING_FRAMES = 50_000
TUNING_ROUNDS = 2
CANDIDATE_WEIGHTS = {
    "bonus": (-12, -8, -4, -2, 0, 2, 4, 6, 8, 10, 13, 16),
    "bigram": (0, 1, 2, 3, 4),
    "duration": (0, 1, 2, 3, 4),
    "prior": (0, 0.25, 0.5, 0.75, 1),
}


def find_run_starts(labels: Indices) -> Indices:
    """Return the index at which each run of equal labels starts."""
    return np.flatnonzero(np.diff(labels, prepend=-1))


def merge_repeats(path: Indices) -> Transcript:
    """Return one label for each run of equal frame labels."""
    phones: Transcript = path[find_run_starts(path)].tolist()
    return phones


def compute_error_rate(references: Sequence[Transcript], hypotheses: Sequence[Transcript]) -> float:
    """Return the total edit distance divided by the total length of `references`."""
    error_count = sum(map(Levenshtein.distance, references, hypotheses))
    return error_count / max(1, sum(map(len, references)))


def tune_decoder(
    counts: PhoneCounts, posteriors: Sequence[FloatArray], references: Sequence[Transcript]
) -> ViterbiDecoder:
    """Minimize the error rate by coordinate descent, on evenly spaced utterances."""
    stride = -(-sum(map(len, posteriors)) // MAX_TUNING_FRAMES)
    posteriors, references = posteriors[::stride], references[::stride]
    best_weights = DecoderWeights()
    error_rates: dict[DecoderWeights, float] = {}
    for name, values in list(CANDIDATE_WEIGHTS.items()) * TUNING_ROUNDS:
        candidates = [best_weights]  # first, so that it wins a tie
        candidates += [best_weights.model_copy(update={name: float(value)}) for value in values]
        decoders = [ViterbiDecoder(counts, w) for w in set(candidates) - error_rates.keys()]
        if decoders:
            paths = _decode_utterances(decoders, posteriors)
            for index, decoder in enumerate(decoders):
                hypotheses = [merge_repeats(utterance_paths[index]) for utterance_paths in paths]
                error_rates[decoder.weights] = compute_error_rate(references, hypotheses)
        best_weights = min(candidates, key=error_rates.__getitem__)
    return ViterbiDecoder(counts, best_weights)
