"""Audio in any form that a user may pass, as blocks of 16 kHz mono samples."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from numpy.typing import ArrayLike

from mtlspeech.corpora.audio import (
    Samples,
    check_duration,
    convert_array,
    iterate_audio_blocks,
    read_duration,
    resample_array,
)
from mtlspeech.corpora.corpus import Seconds
from mtlspeech.errors import InputError

Audio = str | os.PathLike[str] | bytes | BinaryIO | Mapping[str, Any] | ArrayLike


@dataclass(frozen=True)
class Recording:
    name: str
    duration: Seconds
    blocks: Iterable[Samples]
    """A file is read only as they are consumed."""


def open_recording(audio: Audio, rate: float | None = None) -> Recording:
    """Open a path, a file's bytes, a binary file, `{"array", "sampling_rate"}`, or an array."""
    source: Any = audio
    is_file = isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")
    is_array = not is_file and (hasattr(source, "__len__") or not hasattr(source, "__getitem__"))
    if is_array and not isinstance(source, Mapping):
        return _open_array(source, rate)
    if rate is not None:
        raise InputError(f"rate={rate}: is only for an array; this audio has its own rate")
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(os.path.expanduser(source)))
    if is_file:
        return _decode_content(source.read() if hasattr(source, "read") else source)
    try:  # a mapping, or the decoder object of a Hugging Face dataset
        return _open_array(source["array"], source["sampling_rate"])
    except KeyError as error:
        raise InputError(f"audio has no key {error}; expected array and sampling_rate") from error


def _open_path(path: Path) -> Recording:
    try:
        duration = read_duration(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    check_duration(path, duration)
    return Recording(str(path), duration, iterate_audio_blocks(path))


def _open_array(array: ArrayLike, rate: float | None) -> Recording:
    samples = convert_array(array, rate)
    assert rate is not None
    return Recording("the array", len(samples) / rate, resample_array(samples, rate))


def _decode_content(content: object) -> Recording:
    """Decode through a temporary file, so that bytes get the same checks as a path."""
    name = "the audio bytes"
    if not isinstance(content, bytes | bytearray):
        raise InputError(f"the file gives {type(content).__name__}; open it in binary mode")
    with TemporaryDirectory() as directory:
        (path := Path(directory, "audio")).write_bytes(content)
        try:
            recording = _open_path(path)
            return replace(recording, name=name, blocks=list(recording.blocks))
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
