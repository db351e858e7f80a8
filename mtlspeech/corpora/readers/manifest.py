"""The `csv` reader and writer: a manifest with one row per utterance."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, TextIO

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, field_validator

from mtlspeech.corpora.corpus import NO_ANNOTATIONS, Level, Seconds, Segment, Span, Split, Utterance
from mtlspeech.corpora.files import (
    UnicodePathMatcher,
    check_file_size,
    find_confusable_names,
    normalize_unicode,
)
from mtlspeech.corpora.readers import get_readers
from mtlspeech.corpora.readers.base import UNKNOWN_LICENSE, Name, Reader, UtteranceCollector
from mtlspeech.errors import InputError
from mtlspeech.utils.csv_files import Table, read_table, write_rows

MAX_MANIFEST_BYTES = 256_000_000
SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "development", "devel", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What R, pandas, SQL and spreadsheets write for a missing value.
MISSING_VALUES = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"}
MISSING_VALUES |= {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}
_Time = Annotated[Seconds, Field(ge=0, allow_inf_nan=False)]
_SEGMENTS_ADAPTER = TypeAdapter(list[tuple[_Time, _Time, Name | None]])


class Columns(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """The column name of each utterance field. None disables an optional field."""

    utterance: Name | None = "utterance"
    path: Name = "path"
    corpus: Name | None = "corpus"
    speaker: Name = "speaker"
    label: Name = "label"
    group: Name | None = "group"
    session: Name | None = "session"
    split: Name | None = "split"
    start: Name | None = "start"
    end: Name | None = "end"
    segments: Name | None = "segments"


class Row(NamedTuple):
    number: int
    cells: Mapping[str, str]
    """By the field names of `Columns`."""
    annotations: Mapping[str, str]
    has_extra_cells: bool

    def get_optional(self, key: str) -> str | None:
        cell = self.cells.get(key, "")
        return None if cell in MISSING_VALUES else normalize_unicode(cell)

    def get_required(self, key: str) -> str:
        if (value := self.get_optional(key)) is None:
            detail = f", only {self.cells[key]!r}" if self.cells.get(key) else ""
            raise InputError(f"has no {key}{detail}")
        return value


class ManifestReader(Reader, frozen=True):
    name = "csv"
    expected_files = "a header with path, speaker and label, then a row for each recording"
    split_advice = "To ignore a column, add {0}columns.split=null or {0}columns.session=null."
    row_noun: ClassVar[str] = "line"
    """The word before `Row.number` in messages."""

    columns: Columns = Columns()
    encoding: str = "utf-8"

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError as error:
            raise ValueError("should be an encoding, such as utf-8 or cp949") from error
        return encoding

    @cached_property
    def level(self) -> Level:
        """`frame` if the manifest has segments and no labels."""
        has_segments = any(row.cells.get("segments") for row in self._rows)
        has_labels = any(row.cells.get("label") for row in self._rows)
        return "frame" if has_segments and not has_labels else "utterance"

    def get_license(self, corpus_name: str) -> str:
        return _get_licenses().get(corpus_name, self.license)

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        matcher = UnicodePathMatcher()
        number_by_id: dict[tuple[str, str], int] = {}
        for row in self._rows:
            with collector.record_faults(f"{self.location}, {self.row_noun} {row.number}: "):
                utterance = self._parse_row(row, matcher)
                first_number = number_by_id.setdefault((utterance.corpus, utterance.id), row.number)
                if first_number != row.number:
                    raise InputError(
                        f"duplicate id {utterance.id}; {self.row_noun} {first_number} has it too"
                    )
                if utterance.label is None or collector.select_label(utterance.label):
                    collector.add_utterance(utterance)
        for corpus_name in {corpus_name for corpus_name, _ in collector.utterances}:
            speakers = (u.speaker for u in collector.utterances.values() if u.corpus == corpus_name)
            if confusable := find_confusable_names(speakers):
                raise InputError(
                    f"{self.location}: the speakers {confusable[0]!r} and {confusable[1]!r} differ "
                    "only in case, width or a final period; use one spelling, or rename one"
                )

    @property
    def _base_directory(self) -> Path:
        """The directory that relative audio paths start from."""
        return self.root.parent

    @property
    def _default_corpus_name(self) -> str:
        return normalize_unicode("/".join(self.root.parts[-2:]))

    def _load_table(self) -> Table:
        if not self.root.is_file():
            cause = "a directory; give the manifest in it" if self.root.is_dir() else "no such file"
            raise InputError(f"{self.root}: {cause}")
        check_file_size(self.root, MAX_MANIFEST_BYTES)
        return read_table(self.root, self.encoding, [name for _, name in self.columns if name])

    @cached_property
    def _table(self) -> Table:
        return self._load_table()

    @cached_property
    def _rows(self) -> list[Row]:
        header = [normalize_unicode(name) for name in self._table.header]
        field_indices = self._find_columns(header)
        annotation_indices = {
            name: header.index(name)
            for index, name in enumerate(header)
            if name and index not in field_indices.values()
        }
        rows = []
        for number, cells in self._table.rows:
            if [cell.lower() for cell in cells] == self._table.header:  # concatenated files
                continue
            padded = cells + [""] * (len(header) - len(cells))
            fields = {key: padded[index] for key, index in field_indices.items()}
            annotations = {
                name: normalize_unicode(padded[index]) for name, index in annotation_indices.items()
            }
            has_extra_cells = any(cells[len(header) :])
            rows.append(Row(number, fields, annotations or NO_ANNOTATIONS, has_extra_cells))
        return rows

    def _find_columns(self, header: list[str]) -> dict[str, int]:
        """Return the column index of each field of `Columns` that the header has."""
        indices = {}
        for key, name in self.columns:
            count = header.count(name.lower()) if name else 0
            if count > 1:
                raise InputError(f"{self.location}: has {count} columns named {name!r}")
            if count:
                indices[key] = header.index(name.lower())
        required = {"path", "speaker", "segments" if "segments" in indices else "label"}
        for key, name in self.columns:
            if key not in indices and name and (key in required or name != key):
                if any("\0" in column for column in header):
                    raise InputError(f"{self.location}: not {self.encoding} text; set encoding")
                column_names = ", ".join(header)[:200] or "none"
                raise InputError(
                    f"{self.location}: no column {name!r} (it has {column_names}); "
                    f"set columns.{key}"
                )
        return indices

    def _parse_row(self, row: Row, matcher: UnicodePathMatcher) -> Utterance:
        if row.has_extra_cells:
            raise InputError(f"has more cells than the header; quote {self._table.delimiter!r}")
        if any("\0" in cell for cell in row.cells.values()):
            raise InputError("has a null character")
        path = posixpath.normpath(row.get_required("path").replace("\\", "/"))
        span = self._parse_span(row.get_optional("start"), row.get_optional("end"))
        default_id = f"{path}:{span.start}-{span.end}" if span else path
        if self.level == "frame":
            label = None
        elif row.cells.get("label") in (self.labels or ()):  # `labels` may rename a missing value
            label = row.cells["label"]
        else:
            label = row.get_required("label")
        return Utterance(
            corpus=_normalize_corpus_name(row.get_optional("corpus") or self._default_corpus_name),
            id=row.get_optional("utterance") or default_id,
            audio=matcher.match_path(self._base_directory / os.path.expanduser(path)),
            speaker=row.get_required("speaker"),
            label=label,
            segments=_parse_segments(row.get_required("segments")) if label is None else (),
            span=span,
            group=row.get_optional("group"),
            session=row.get_optional("session"),
            split=_parse_split(row.get_optional("split")),
            annotations=row.annotations,
        )

    def _parse_span(self, start: str | None, end: str | None) -> Span | None:
        if start is None and end is None:
            return None
        if start is None or end is None:
            raise InputError("has only one of start and end; give both or neither")
        span = Span(self._parse_seconds(start), self._parse_seconds(end))
        if span.end <= span.start:
            raise InputError(f"the span from {start} to {end} is empty")
        return span

    def _parse_seconds(self, cell: str) -> Seconds:
        if self._table.delimiter != ";" and re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", cell):
            raise InputError(f"the comma in {cell!r} may mark thousands or decimals; use a point")
        if not re.fullmatch(r"\+?([0-9]{1,9}[.,]?|[.,][0-9])[0-9]*([eE][-+]?[0-9]{1,2})?", cell):
            raise InputError(f"{cell[:40]!r} is not a time in seconds")
        return float(cell.replace(",", "."))


@cache
def _get_licenses() -> dict[str, str]:
    """Return the license of each published corpus that has a reader."""
    readers = get_readers().values()
    return {reader.name: reader.license for reader in readers if reader.license != UNKNOWN_LICENSE}


def _normalize_corpus_name(name: str) -> str:
    """Map a name such as `CREMA-D` to its reader's, `cremad`, so that speaker ids match."""
    reader_name = re.sub(r"[-_ ]", "", name.lower())
    return reader_name if reader_name in _get_licenses() else name


def _parse_split(cell: str | None) -> Split | None:
    if cell and cell.lower() not in SPLIT_ALIASES:
        raise InputError(f"the split {cell[:40]!r} should be train, validation or test")
    return SPLIT_ALIASES[cell.lower()] if cell else None


def _parse_segments(cell: str) -> tuple[Segment, ...]:
    try:
        segments = tuple(Segment(*values) for values in _SEGMENTS_ADAPTER.validate_json(cell))
    except ValidationError as error:
        raise InputError(
            f'segments={cell:.40}: should be JSON with times in seconds, as in [[0, 0.2, "sil"]]'
        ) from error
    if not segments or any(end < start for start, end, _ in segments):
        raise InputError("has no segments, or one that ends before it starts")
    return segments


def write_manifest(file: TextIO, utterances: Iterable[Utterance]) -> None:
    """Write the standard columns, with absolute paths so that the file can be saved anywhere."""
    rows = (
        (
            *(u.id, str(u.audio), u.corpus, u.speaker, u.label, u.group, u.session, u.split),
            *(u.span or (None, None)),
            json.dumps(u.segments, ensure_ascii=False) if u.segments else None,
        )
        for u in utterances
    )
    write_rows(file, [list(Columns.model_fields), *rows])
