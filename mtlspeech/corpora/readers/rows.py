"""The reader of in-memory data: an iterable of mappings, a DataFrame or a Hugging Face dataset.

The data is converted to a manifest's table of text, so `ManifestReader` does all the parsing.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import PrivateAttr

from mtlspeech.corpora.audio import UNSUPPORTED_SUFFIXES, convert_array
from mtlspeech.corpora.corpus import UNNAMED_CORPUS, Segment, Utterance
from mtlspeech.corpora.files import AUDIO_SUFFIXES, UnicodePathMatcher, normalize_unicode
from mtlspeech.corpora.readers.base import Reader
from mtlspeech.corpora.readers.manifest import Columns, ManifestReader, Row
from mtlspeech.errors import InputError, validate_config
from mtlspeech.utils.csv_files import Table
from mtlspeech.utils.storage import compute_fingerprint, open_atomic

AUDIO_COLUMN = "audio"
INT16_SCALE = 1 << 15


class ConvertedRows(NamedTuple):
    table: Table
    errors: Mapping[int, str]
    """The message of each row that could not be converted, by row index."""
    audio_directory: Path
    location: str


class RowsReader(ManifestReader, frozen=True):
    """Created by `build_rows_reader`. `root` is the base directory of relative audio paths."""

    name = UNNAMED_CORPUS
    expected_files = "rows with path or audio, speaker and label"
    is_selectable = False
    row_noun = "row"

    _data: ConvertedRows = PrivateAttr()

    def __repr__(self) -> str:
        """Include a hash of the rows, because callers cache corpora by this string."""
        return f"{super().__repr__()}#{compute_fingerprint(self._data)}"

    @property
    def location(self) -> str:
        return self._data.location

    @property
    def _base_directory(self) -> Path:
        return self.root

    @property
    def _default_corpus_name(self) -> str:
        return self.name

    def _load_table(self) -> Table:
        return self._data.table

    def _parse_row(self, row: Row, matcher: UnicodePathMatcher) -> Utterance:
        if row.number in self._data.errors:
            raise InputError(self._data.errors[row.number])
        is_in_memory = Path(row.cells["path"]).parent == self._data.audio_directory
        if is_in_memory and not row.get_optional("utterance"):
            # Zero-padded, so that sorting by id keeps the row order.
            width = len(str(len(self._table.rows) - 1))
            row = row._replace(cells={**row.cells, "utterance": f"{row.number:0{width}}"})
        return super()._parse_row(row, matcher)


def build_rows_reader(
    rows: Iterable[Any], settings: Mapping[str, Any], location: str, audio_directory: Path
) -> Reader:
    """Return a reader of `rows`, which is iterated once, now.

    `settings` are those of the `csv` reader, with `root` defaulting to the working directory.
    `location` names the data in messages, as in `data['emotion']`. In-memory audio is saved in
    `audio_directory` under the SHA-256 of its content. `Reader.read` reports faulty rows.
    """
    settings = {**settings, "root": settings.get("root") or Path.cwd()}
    reader = validate_config(RowsReader, settings, f"{location}: ")
    audio_directory = audio_directory.absolute()
    text_rows, errors = [], {}
    for index, row in enumerate(_iterate_rows(rows, location)):
        try:
            text_rows.append(_convert_row(row, reader.columns, audio_directory))
        except InputError as error:
            text_rows.append({})
            errors[index] = str(error)
    if len(errors) == len(text_rows):  # there is no header to validate
        messages = [f"{location}, row {index}: {message}" for index, message in errors.items()]
        raise InputError("\n".join(messages) or f"{location}: has no rows")
    header = list(dict.fromkeys(name for row in text_rows for name in row))
    cells = ([row.get(name, "") for name in header] for row in text_rows)
    table = Table(header, ",", list(enumerate(cells)))
    reader._data = ConvertedRows(table, errors, audio_directory, location)  # type: ignore[misc]
    return reader


def _iterate_rows(rows: Any, location: str) -> Iterator[Any]:
    """Yield the rows of a DataFrame, a dataset or any other iterable, with class names decoded."""
    is_iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")  # as torch's datasets
    if isinstance(rows, str | bytes | Mapping) or not is_iterable:
        raise InputError(
            f"{location}: has type {type(rows).__name__}; expected an iterable of mappings, "
            "a DataFrame, or one split of a Hugging Face dataset"
        )
    source: Any = rows.with_format(None) if hasattr(rows, "with_format") else rows
    if hasattr(source, "itertuples"):
        for values in source.itertuples(index=False, name=None):
            yield dict(zip(source.columns, values, strict=True))
        return
    features = getattr(source, "features", None) or {}
    class_names = {
        column: dict(enumerate(feature.names))  # -1, an unlabelled row, has no name
        for column, feature in features.items()
        if hasattr(feature, "int2str")
    }
    for row in source:
        decoded = {
            column: names.get(int(row[column]))
            for column, names in class_names.items()
            if not _is_missing(row.get(column))
        }
        yield {**row, **decoded} if decoded else row


def _convert_row(row: Any, columns: Columns, audio_directory: Path) -> dict[str, str]:
    """Return a manifest's cells by lowercase column name, without other non-scalar values."""
    if not isinstance(row, Mapping):
        raise InputError(f"has type {type(row).__name__}; expected a mapping of column names")
    values = {normalize_unicode(str(name)).strip().lower(): value for name, value in row.items()}
    if len(values) < len(row):
        raise InputError(f"has column names that differ only in case: {list(row)}")
    path_column = columns.path.lower()
    if path_column == "path" and not _is_missing(audio := values.pop(AUDIO_COLUMN, None)):
        values[path_column] = audio
    if path_column in values:
        values[path_column] = _resolve_audio(values[path_column], audio_directory)
    if columns.segments and (segments_column := columns.segments.lower()) in values:
        values[segments_column] = _format_segments(values[segments_column])
    cells = {name: text for name, v in values.items() if (text := _format_scalar(v)) is not None}
    for key, name in columns:
        if name and name.lower() in values.keys() - cells.keys():
            raise InputError(
                f"columns.{key}={name}: the cell has type {type(values[name.lower()]).__name__}; "
                "expected a string or a number"
            )
    return cells


def _is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, an empty string, or pandas's NA or NaT."""
    if isinstance(value, str):
        return not value
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _format_scalar(value: Any) -> str | None:
    """Return `value` as a manifest's cell, or None if it is not a scalar."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        value = value.item()
    if _is_missing(value):
        return ""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # pandas converts an integer column with NaN to floats
    is_container = hasattr(value, "__getitem__") and not isinstance(value, np.generic)
    return str(value).strip() if isinstance(value, str) or not is_container else None


def _format_segments(segments: Any) -> Any:
    """Return a list of tuples or mappings, or a mapping of lists, as a manifest's JSON."""
    if isinstance(segments, str) or _is_missing(segments):
        return segments
    try:
        if isinstance(segments, Mapping):
            segments = zip(*(segments[key] for key in Segment._fields), strict=True)
        triples = [
            [segment[key] for key in Segment._fields] if isinstance(segment, Mapping) else segment
            for segment in segments
        ]
        return json.dumps(
            [
                [float(start), float(end), _format_scalar(label) or None]
                for start, end, label in triples
            ]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            "segments should be a list of (start, end, label), or of mappings with those keys"
        ) from error


def _resolve_audio(audio: Any, audio_directory: Path) -> object:
    """Return the path in an audio cell, or that of a file to which its content is saved."""
    if _is_missing(audio):
        return None
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio)
    if isinstance(audio, bytes):
        audio = {"bytes": audio}
    if not isinstance(audio, Mapping) or audio.get("array") is not None:
        return _save_content(_encode_wav(audio), ".wav", audio_directory)
    if not isinstance(audio.get("bytes"), bytes):
        return audio.get("path")
    suffix = Path(str(audio.get("path"))).suffix.lower()
    is_audio_suffix = suffix in AUDIO_SUFFIXES + UNSUPPORTED_SUFFIXES
    return _save_content(audio["bytes"], suffix if is_audio_suffix else "", audio_directory)


def _encode_wav(audio: Any) -> bytes:
    """Return `audio["array"]` as a mono WAV file at `audio["sampling_rate"]` Hz, losslessly.

    Samples from a plain 16-bit WAV file give that file's bytes, so leak checks recognize them.
    """
    from scipy.io import wavfile  # soundfile puts a timestamp in float WAV files

    try:
        array, rate = audio["array"], audio["sampling_rate"]
    except (LookupError, TypeError) as error:
        raise InputError(
            f"audio has type {type(audio).__name__}; expected a path, "
            "{'array': ..., 'sampling_rate': ...} or {'bytes': ...}"
        ) from error
    except RuntimeError as error:  # a decoder object decodes on access
        raise InputError(f"audio cannot be decoded: {error}") from error
    rate_text = _format_scalar(rate) or ""
    if not rate_text.isdecimal():
        raise InputError(f"sampling_rate={rate!r}: should be an integer in Hz, such as 16000")
    file, samples = io.BytesIO(), convert_array(array, int(rate_text))
    integers = (samples * INT16_SCALE).clip(-INT16_SCALE, INT16_SCALE - 1).astype(np.int16)
    is_16_bit = np.array_equal(integers, samples * INT16_SCALE)
    wavfile.write(file, int(rate_text), integers if is_16_bit else samples)
    return file.getvalue()


def _save_content(content: bytes, suffix: str, audio_directory: Path) -> Path:
    path = audio_directory / (hashlib.sha256(content).hexdigest() + suffix)
    if not path.exists():  # rewriting would invalidate the feature cache
        with open_atomic(path) as file:
            file.write(content)
    return path
