"""Reading and validating audio files and arrays, and resampling them to 16 kHz mono."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from numbers import Real
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike, NDArray

from mtlspeech.corpora.corpus import Seconds, Span
from mtlspeech.errors import InputError
from mtlspeech.utils.storage import get_file_version

SAMPLE_RATE = 16_000
BLOCK_SAMPLES = 1 << 20  # bounds the memory that decoding a long recording needs
SPHERE_HEADER_BYTES = 1024
HASHED_BYTES = 1 << 15
MAX_CLIP_HOURS = 3
MAX_CHANNELS = 64
MIN_RATE, MAX_RATE = 1_000, 1_000_000
MAX_AMPLITUDE = 16  # larger floats indicate an integer scale, rather than clipping of ±1
UNSUPPORTED_SUFFIXES = (".m4a", ".aac", ".mp4", ".wma", ".webm", ".amr", ".3gp")
# A streaming writer puts a size of at least this in a WAV header to mean "unknown".
UNKNOWN_WAV_BYTES = 0x7FFF_0000
_CHUNK_SIZE_MISMATCH = re.compile(
    r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)"
)
_TRUNCATED_MESSAGE = "truncated; it has fewer samples than its header declares"

Samples = NDArray[np.float32]


def read_audio(path: Path, span: Span | None = None) -> Samples:
    """Return the `[samples]` of a file or of its `span`, at 16 kHz with the channels averaged."""
    return np.concatenate([np.empty(0, np.float32), *iterate_audio_blocks(path, span)])


def iterate_audio_blocks(path: Path, span: Span | None = None) -> Iterator[Samples]:
    """Yield the result of `read_audio` in consecutive blocks."""
    with _open_audio(path) as audio_file:
        blocks = _iterate_mono_blocks(path, audio_file, span)
        yield from _resample_blocks(blocks, audio_file.samplerate)


def convert_array(array: ArrayLike, rate: float | None) -> Samples:
    """Validate an array at `rate` Hz, and return it as mono float32 `[samples]` at that rate.

    `array` is a NumPy array, tensor or list of int16, int32 or floats within ±1, with shape
    `[samples]`, `[channels, samples]` or `[samples, channels]`.
    """
    if not isinstance(rate, Real) or not MIN_RATE <= float(rate) <= MAX_RATE:
        raise InputError(f"rate={rate!r}: an array needs its rate in Hz, such as 16000")
    if hasattr(array, "detach"):  # a tensor; this module must not import torch
        array = array.detach().cpu()
    try:
        samples = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"the array cannot be converted to a NumPy array: {error}") from error
    if samples.ndim not in (1, 2) or not 0 < samples.size <= MAX_CHANNELS * max(samples.shape):
        raise InputError(
            f"an array of shape {samples.shape} is not samples; expected [samples], "
            f"[channels, samples] or [samples, channels], with at most {MAX_CHANNELS} channels"
        )
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or not (
        -MAX_AMPLITUDE < samples.min() <= samples.max() < MAX_AMPLITUDE
    ):
        peak = f", peak {np.abs(samples).max():g}" if samples.dtype.kind in "fiu" else ""
        raise InputError(
            f"dtype={samples.dtype}{peak}: an array should hold int16, int32, "
            "or finite floats within ±1"
        )
    samples = samples.astype(np.float32, copy=False)
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    check_duration("the array", len(samples) / float(rate))
    return samples


def resample_array(samples: Samples, rate: float) -> Iterator[Samples]:
    """Yield mono `[samples]` at `rate` Hz in blocks at 16 kHz."""
    blocks = (
        np.ascontiguousarray(samples[start : start + BLOCK_SAMPLES])
        for start in range(0, len(samples), BLOCK_SAMPLES)
    )
    return _resample_blocks(blocks, rate)


def _iterate_mono_blocks(
    path: Path, audio_file: soundfile.SoundFile, span: Span | None
) -> Iterator[Samples]:
    rate = audio_file.samplerate
    start, stop = (round(time * rate) for time in span) if span else (0, audio_file.frames)
    # libsndfile converts integers to floats three times slower than NumPy.
    dtype, full_scale = ("int16", 1 << 15) if audio_file.subtype == "PCM_16" else ("float32", 1)
    is_float = audio_file.subtype in ("FLOAT", "DOUBLE")
    if start:
        audio_file.seek(start)
    for offset in range(start, stop, BLOCK_SAMPLES):
        block = audio_file.read(min(BLOCK_SAMPLES, stop - offset), dtype=dtype)
        # An MP3 header may only estimate the length, so 0.25 s may be missing.
        if len(block) < min(BLOCK_SAMPLES, stop - offset - rate // 4):
            raise InputError(f"{path}: {_TRUNCATED_MESSAGE}")
        if is_float and not np.abs(block).max(initial=0) < MAX_AMPLITUDE:
            raise InputError(f"{path}: has samples that are not finite, or far beyond ±1")
        # Adding columns is several times faster than `mean` along the short channel axis.
        channels = block.reshape(-1, audio_file.channels).T
        total = reduce(np.add, channels[1:], channels[0].astype(np.float32))
        yield total / (full_scale * audio_file.channels)


def _resample_blocks(blocks: Iterator[Samples], rate: float) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    stream = soxr.ResampleStream(rate, SAMPLE_RATE, num_channels=1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def read_duration(path: Path) -> Seconds:
    """Return the duration in the file's header. An empty or truncated file is an `InputError`."""
    return _read_duration_cached(path, get_file_version(path))


@cache  # a file can hold many utterances
def _read_duration_cached(path: Path, file_version: object) -> Seconds:
    if not path.is_file():
        raise InputError(f"{path}: a directory, pipe or device; audio must be in a file")
    with _open_audio(path) as audio_file:
        if audio_file.frames == 0:
            raise InputError(f"{path}: has no samples")
        if _is_truncated(path, audio_file):
            raise InputError(f"{path}: {_TRUNCATED_MESSAGE}")
        return float(audio_file.frames / audio_file.samplerate)


def check_duration(name: object, duration: Seconds) -> None:
    if duration > MAX_CLIP_HOURS * 3600:
        raise InputError(
            f"{name}: lasts {duration / 3600:.1f} hours; "
            f"the limit is {MAX_CLIP_HOURS} hours per clip"
        )


def hash_audio(path: Path) -> int:
    """Return a 64-bit hash of the file's size, start and middle, which identifies its copies."""
    return _hash_audio_cached(path, get_file_version(path))


def hash_audio_files(paths: Iterable[Path]) -> NDArray[np.int64]:
    """Return the sorted, distinct values of `hash_audio`."""
    return np.unique(np.array([hash_audio(path) for path in paths], np.int64))


@cache
def _hash_audio_cached(path: Path, file_version: object) -> int:
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(HASHED_BYTES)
        file.seek(size // 2)
        content = b"%d" % size + start + file.read(HASHED_BYTES)
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _is_truncated(path: Path, audio_file: soundfile.SoundFile) -> bool:
    """Detect truncation, which libsndfile does not report as an error."""
    if audio_file.format == "NIST":
        sample_count = re.search(rb"sample_count -i (\d+)", _read_header(path))
        return sample_count is not None and int(sample_count[1]) > audio_file.frames
    if "lacks an end-of-stream bit" in audio_file.extra_info:
        return True
    if audio_file.format in ("FLAC", "OGG"):
        try:
            audio_file.seek(-1, soundfile.SEEK_END)
            return not len(audio_file.read(1))
        except soundfile.LibsndfileError:
            return True
    sizes = _CHUNK_SIZE_MISMATCH.search(audio_file.extra_info)
    return sizes is not None and int(sizes[2]) < int(sizes[1]) < UNKNOWN_WAV_BYTES


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stop soundfile from seeking after each read, which corrupts the MP3 decoder's output."""
        return False


@contextmanager
def _open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    name = path if os.name == "nt" else os.fsencode(path)  # soundfile rejects surrogate escapes
    try:
        with _SequentialSoundFile(name) as audio_file:
            yield audio_file
    except soundfile.LibsndfileError as error:
        if _read_header(path).startswith(b"version https://git-lfs"):
            raise InputError(f"{path}: a Git LFS pointer, not audio; run `git lfs pull`") from error
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise InputError(f"{path}: libsndfile cannot read this format; convert it") from error
        raise InputError(f"{path}: unreadable audio ({error.error_string.rstrip('.')})") from error
    except TypeError as error:  # soundfile requires a sample rate for a `.raw` file
        raise InputError(f"{path}: audio with no header; convert it to WAV") from error


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(SPHERE_HEADER_BYTES)
