"""The feature cache: features are computed once, then memory-mapped."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from mtlspeech.corpora.audio import iterate_audio_blocks
from mtlspeech.corpora.corpus import Clip, Seconds, Utterance
from mtlspeech.errors import InputError
from mtlspeech.features.base import Frontend
from mtlspeech.features.extraction import CHUNK_SECONDS, AudioChunk, Chunker
from mtlspeech.features.frames import Frames, Resolution
from mtlspeech.utils.console import iterate_with_progress
from mtlspeech.utils.devices import CPU
from mtlspeech.utils.runtime import iterate_batches, map_items_in_threads
from mtlspeech.utils.storage import (
    build_directory_once,
    compute_fingerprint,
    get_file_version,
    open_atomic,
)

AUDIO_DECODING_VERSION = 1
"""Increment it whenever decoding, resampling or chunking gives an extractor different samples."""
VALUES_FILE, OFFSETS_FILE, FAULTS_FILE = "values.bin", "offsets.npy", "faults.json"

IndexedChunks = Iterable[tuple[int, AudioChunk]]
"""Chunks, each with the index of its utterance."""


def load_or_compute_features(
    utterances: Sequence[Utterance],
    frontend: Frontend,
    resolution: Resolution,
    cache_directory: Path,
    device: torch.device = CPU,
) -> tuple[Frames, dict[Clip, str]]:
    """Return the features of `utterances`, and an error message for each undecodable clip.

    The utterances of those clips are omitted. Features are not standardized, so all folds and seeds
    share them. `device` changes only their rounding, and is not part of the cache key.
    """
    key = compute_fingerprint(
        AUDIO_DECODING_VERSION,
        frontend.version,
        frontend.model_dump(mode="json"),
        resolution.model_dump(),
        [
            (utterance.audio.absolute(), utterance.span, get_file_version(utterance.audio))
            for utterance in utterances
        ],
    )

    def build_entry(partial_directory: Path) -> None:
        chunker = Chunker(frontend.build_extractor([resolution]), device=device)
        _CacheWriter(frontend, chunker).write_entry(utterances, partial_directory)

    directory = cache_directory / "frames" / key
    build_directory_once(directory, build_entry)
    try:
        faults = json.loads((directory / FAULTS_FILE).read_bytes())
        offsets = np.load(directory / OFFSETS_FILE)
        frames = Frames.map_file(directory / VALUES_FILE, offsets, frontend, resolution)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{directory}: damaged cache entry; delete it and run again") from error
    return frames, {utterances[index].clip: message for index, message in faults}


class _CacheWriter:
    """Decodes audio and extracts features in worker threads, and writes them in order."""

    def __init__(self, frontend: Frontend, chunker: Chunker) -> None:
        self.frontend, self.chunker = frontend, chunker
        self.faults: dict[int, str] = {}
        """The error message of each undecodable utterance, by its index."""

    def write_entry(self, utterances: Sequence[Utterance], directory: Path) -> None:
        batches = map_items_in_threads(self._extract_batch, self._iterate_batches(utterances))
        frame_counts = []
        with (directory / VALUES_FILE).open("wb") as file:
            for index, chunk_features in groupby(chain.from_iterable(batches), key=itemgetter(0)):
                start_position, frame_count = file.tell(), 0
                for _, features in chunk_features:
                    file.write(features.data)
                    frame_count += len(features)
                if index in self.faults:  # decoding failed after the first chunks
                    file.truncate(file.seek(start_position))
                else:
                    frame_counts.append(frame_count)
            file.flush()
            os.fsync(file.fileno())
        faults = sorted(self.faults.items())
        if not frame_counts:
            raise InputError("\n".join(message for _, message in faults))
        with open_atomic(directory / FAULTS_FILE) as faults_file:
            faults_file.write(json.dumps(faults).encode())
        with open_atomic(directory / OFFSETS_FILE) as offsets_file:
            np.save(offsets_file, np.cumsum([0, *frame_counts], dtype=np.int64))

    def _iterate_batches(self, utterances: Sequence[Utterance]) -> Iterator[IndexedChunks]:
        """Yield short clips lazily, for a worker to decode. A long clip is decoded here."""
        corpus_names = ", ".join(sorted({utterance.corpus for utterance in utterances}))
        description = f"{self.frontend.name} of {corpus_names:.40}"
        progress = iterate_with_progress(utterances, len(utterances), description)
        batch_seconds = self.chunker.batch_seconds
        for batch in iterate_batches(enumerate(progress), _get_duration, batch_seconds):
            chunks = self._decode_chunks(batch)
            if _get_duration(batch[-1]) <= batch_seconds:
                yield chunks
            else:
                min_seconds = batch_seconds - CHUNK_SECONDS  # leaves room for the last chunk
                yield from iterate_batches(chunks, lambda item: item[1].duration, min_seconds)

    def _decode_chunks(self, batch: Iterable[tuple[int, Utterance]]) -> IndexedChunks:
        for index, utterance in batch:
            try:
                for chunk in self.chunker.iterate_chunks(iterate_audio_blocks(*utterance.clip)):
                    yield index, chunk
            except InputError as error:
                self.faults[index] = str(error)

    def _extract_batch(self, batch: IndexedChunks) -> list[tuple[int, NDArray[np.floating]]]:
        """Return each chunk's utterance index and `[frames, frame_size]` features."""
        if not (indexed_chunks := list(batch)):
            return []
        indices, chunks = zip(*indexed_chunks, strict=True)
        (chunk_features,) = self.chunker.extract_frames(chunks)
        # One transfer from the device, after the conversion that may halve its size.
        values = torch.cat(chunk_features).to(getattr(torch, self.frontend.storage_dtype)).cpu()
        ends = np.cumsum([len(features) for features in chunk_features])
        return list(zip(indices, np.split(values.numpy(), ends[:-1]), strict=True))


def _get_duration(indexed_utterance: tuple[int, Utterance]) -> Seconds:
    """Return infinity for an utterance that no reader has measured."""
    return indexed_utterance[1].duration or math.inf
