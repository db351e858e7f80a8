"""Reading CSV files as spreadsheets save them, and writing them without formula injection."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import NamedTuple, TextIO

from mtlspeech.errors import InputError
from mtlspeech.utils.storage import open_atomic_text

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50  # title lines may precede the header
MAX_ROWS = 1_000_000
_FORMULA_PATTERN = re.compile(r"'*[-+=@\t\r]")
_FIELD_SIZE_LOCK = Lock()


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write CSV rows, with an apostrophe before text that a spreadsheet would run as a formula."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(
        [_escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )


def save_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with open_atomic_text(path) as file:
        write_rows(file, chain([header], rows))


@lru_cache(4096)
def _escape_cell(cell: str) -> str:
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `write_rows` may have added."""
    return cell[1:] if cell[:1] == "'" and _FORMULA_PATTERN.match(cell) else cell


class Table(NamedTuple):
    header: list[str]
    """Column names in lower case."""
    delimiter: str
    rows: list[tuple[int, list[str]]]
    """The line number and cells of each row that is not blank."""


def read_table(path: Path, encoding: str, columns: Sequence[str]) -> Table:
    """Read a CSV file, detecting its header and delimiter from the expected `columns`."""
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{path}: not {encoding} text; save it as CSV UTF-8, "
            "or set encoding (such as cp949, cp1252 or utf-16)"
        ) from error
    if text.count("\n") > MAX_ROWS + 1:
        raise InputError(f"{path}: has more rows than the limit of {MAX_ROWS:,}")
    with _raise_field_size_limit(len(text)):
        header_line, delimiter, header = _detect_header(text, columns)
        return Table(header, delimiter, list(_iterate_rows(path, text, header_line, delimiter)))


@contextmanager
def _raise_field_size_limit(min_size: int) -> Iterator[None]:
    """Raise the `csv` module's process-wide limit, in characters, for the duration of the block."""
    with _FIELD_SIZE_LOCK:
        previous_limit = csv.field_size_limit(max(min_size, csv.field_size_limit()))
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def _detect_header(text: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and names of the first line with the most `columns`."""
    expected_names = {name.lower() for name in columns}
    candidates = (
        (line_number, delimiter, _parse_header(line, delimiter))
        for line_number, line in enumerate(islice(io.StringIO(text), MAX_HEADER_LINE), start=1)
        for delimiter in DELIMITERS
    )

    def rank_candidate(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        _, _, names = candidate
        return len(expected_names.intersection(names)), len(names)

    return max(candidates, key=rank_candidate, default=(0, ",", []))


def _parse_header(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.lower() for cell in _clean_cells(row)]


def _iterate_rows(
    path: Path, text: str, header_line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text), header_line, None)
    # Without `strict`, an unclosed quotation mark makes the rest of the file one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_line + 1
    try:
        for cells in map(_clean_cells, reader):
            if any(cells):
                yield line_number, cells
            line_number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: a quotation mark is out of place") from error


def _clean_cells(row: Iterable[str]) -> list[str]:
    return [unescape_cell(cell.strip(" \t\n\xa0\u3000\u200b\ufeff")) for cell in row]
