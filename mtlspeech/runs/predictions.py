"""A run's tables of utterances: `splits.csv`, and the files under `predictions/`."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

from mtlspeech.corpora.corpus import Corpus, Split, Utterance
from mtlspeech.errors import InputError
from mtlspeech.runs.results import TaskResult, get_result_type
from mtlspeech.scoring.metrics import Statistics
from mtlspeech.tasks.base import Tables
from mtlspeech.utils.csv_files import save_rows, unescape_cell

SPLITS_FILE = "splits.csv"


def save_splits(
    run_directory: Path, tasks: Mapping[str, tuple[Corpus, Mapping[Split, Sequence[Utterance]]]]
) -> None:
    rows = (
        (task, split, corpus.qualify_name(u, u.id), corpus.qualify_name(u, u.speaker), u.label)
        for task, (corpus, utterances_by_split) in tasks.items()
        for split, utterances in utterances_by_split.items()
        for u in utterances
    )
    header = ("task", "split", "utterance", "speaker", "label")
    save_rows(run_directory / SPLITS_FILE, header, rows)


def save_predictions(run_directory: Path, task: str, split: Split, tables: Tables) -> None:
    for table, columns in tables.items():
        rows = zip(*columns.values(), strict=True)
        save_rows(_get_table_path(run_directory, task, split, table), list(columns), rows)


def read_statistics(run_directory: Path, task: str, result: TaskResult, split: Split) -> Statistics:
    """Reduce a task's stored predictions to sums for each speaker."""
    count_rows = partial(count_stored_rows, run_directory, task, split)
    return get_result_type(result).compute_statistics(count_rows)


def count_stored_rows(
    run_directory: Path, task: str, split: Split, table: str, *columns: str
) -> Counter[tuple[str, ...]]:
    """Count the distinct combinations of two or more `columns` in a prediction table."""
    path = _get_table_path(run_directory, task, split, table)
    if not path.exists():
        hint = "older releases stored only test predictions" if split == "validation" else ""
        raise InputError(f"{path}: missing", hint)
    message = f"{path}: damaged; expected rows with the columns {', '.join(columns)}"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            counts = Counter(map(itemgetter(*map(next(reader, []).index, columns)), reader))
    except (ValueError, IndexError, csv.Error) as error:
        raise InputError(message) from error
    if not counts:
        raise InputError(message)
    return Counter({tuple(map(unescape_cell, row)): count for row, count in counts.items()})


def _get_table_path(run_directory: Path, task: str, split: Split, table: str) -> Path:
    directory = run_directory / "predictions" / ("" if split == "test" else split)
    return directory / (f"{task}.{table}.csv" if table else f"{task}.csv")
