"""The files of `predict`: finding its inputs, and a writer class for each output format."""

import gc
import io
import json
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from praatio.utilities.constants import INTERVAL_TIER, Interval
from praatio.utilities.textgrid_io import getTextgridAsStr

from mtlspeech.corpora.audio import UNSUPPORTED_SUFFIXES
from mtlspeech.corpora.files import AUDIO_SUFFIXES, list_visible_files
from mtlspeech.errors import InputError
from mtlspeech.tasks.predictions import Recognition
from mtlspeech.utils.console import iterate_with_progress, show_error, stderr, use_utf8_output
from mtlspeech.utils.csv_files import write_rows
from mtlspeech.utils.storage import open_atomic

if TYPE_CHECKING:
    from mtlspeech.inference.recognizer import Recognizer

DEFAULT_DIRECTORY = Path("predictions")
MIN_FILES_FOR_PROGRESS = 10


class InputFile(NamedTuple):
    path: Path
    output_stem: Path
    """Relative to the output directory."""


def find_input_files(paths: Iterable[Path]) -> tuple[list[InputFile], list[Exception]]:
    """Return the files among `paths` and the audio under its directories, and their errors."""
    files: dict[Path, InputFile] = {}
    errors: list[Exception] = []
    for path in paths:
        try:
            for file in _list_audio(path) if path.is_dir() else [InputFile(path, Path(path.stem))]:
                files.setdefault(file.path.absolute(), file)
        except (InputError, OSError) as error:
            errors.append(error)
    return _deduplicate_stems(list(files.values())), errors


def _list_audio(directory: Path) -> list[InputFile]:
    suffixes = AUDIO_SUFFIXES + UNSUPPORTED_SUFFIXES  # so that the latter get an error
    paths = [path for path in list_visible_files(directory) if path.suffix.lower() in suffixes]
    if not paths:
        raise InputError(f"{directory}: has no audio files")
    return [InputFile(path, path.relative_to(directory).with_suffix("")) for path in paths]


def _deduplicate_stems(files: Sequence[InputFile]) -> list[InputFile]:
    """Extend equal stems by their directories, and then if necessary by their suffixes."""
    stems = [file.output_stem for file in files]
    paths = {index: Path(os.path.abspath(files[index].path)) for index in _find_duplicates(stems)}
    if paths:
        common_parent = os.path.commonpath([path.parent for path in paths.values()])
        for index, path in paths.items():
            stems[index] = path.relative_to(common_parent).with_suffix("")
        for index in _find_duplicates(stems):
            stems[index] = stems[index].with_name(files[index].path.name)
    return [InputFile(file.path, stem) for file, stem in zip(files, stems, strict=True)]


def _find_duplicates(stems: Sequence[Path]) -> list[int]:
    names = [str(stem).casefold() for stem in stems]
    counts = Counter(names)
    return [index for index, name in enumerate(names) if counts[name] > 1]


def save_new_file(stem: Path, suffix: str, content: bytes) -> Path:
    """Save under the first free numbered name. An existing file may have the user's corrections."""
    for number in count(1):
        path = stem.with_name(stem.name + (f"-{number}" if number > 1 else "") + suffix)
        if not os.path.lexists(path):
            with open_atomic(path) as file:
                file.write(content)
            break
        if path.is_file() and path.read_bytes() == content:
            break
    return path


class PredictionWriter(ABC):
    """Writes each recording's predictions to standard output, and to files if asked."""

    suffix: ClassVar[str]
    is_machine_readable: ClassVar[bool] = False
    header = ""

    def __init__(self, recognizer: "Recognizer", output_directory: Path | None, plot: bool) -> None:
        self.recognizer, self.output_directory, self.has_plots = recognizer, output_directory, plot

    @abstractmethod
    def format_recognition(self, path: Path, recognition: Recognition) -> str: ...

    def predict_files(self, paths: Iterable[Path]) -> int:
        """Return the number of errors. Each is shown, and the other files are still processed."""
        files, errors = find_input_files(paths)
        for error in errors:
            show_error(error)
        if self.recognizer.predictor.is_synthetic:
            stderr.print("This model was trained on synthetic speech.", style="yellow")
        if self.is_machine_readable:
            use_utf8_output()
        sys.stdout.write(self.header)
        results = self.recognizer.each(file.path for file in files)
        if len(files) >= MIN_FILES_FOR_PROGRESS:
            results = iterate_with_progress(results, len(files), "predicting")
        for result, file in zip(results, files, strict=True):
            try:
                if isinstance(result, InputError):
                    raise result
                self._write_recognition(file, result)
            except BrokenPipeError:
                raise
            except (InputError, OSError) as error:
                show_error(error)
                errors.append(error)
        return len(errors)

    def write_text(self, file: InputFile, text: str) -> None:
        if self.output_directory:
            self.save_text(file, text)
        sys.stdout.write(text)

    def save_text(self, file: InputFile, text: str) -> Path:
        content = (self.header + text).encode(errors="surrogateescape")
        return save_new_file(self._get_stem(file), self.suffix, content)

    def _write_recognition(self, file: InputFile, recognition: Recognition) -> None:
        self.write_text(file, self.format_recognition(file.path, recognition))
        sys.stdout.flush()
        if self.has_plots:
            from mtlspeech.inference.plot import plot_recognition  # matplotlib is slow to import

            image = plot_recognition(file.path, recognition, self.recognizer.classes)
            stderr.print(f"Saved {save_new_file(self._get_stem(file), '.png', image)}")
            gc.collect(1)  # a figure has many reference cycles

    def _get_stem(self, file: InputFile) -> Path:
        return (self.output_directory or DEFAULT_DIRECTORY) / file.output_stem


class TableWriter(PredictionWriter):
    suffix = ".txt"

    def format_recognition(self, path: Path, recognition: Recognition) -> str:
        lines = [f"{path}  {recognition.duration:.2f} s"]
        for task, prediction in recognition.predictions.items():
            summary, *details = prediction.to_text().split("\n")
            lines += [f"  {task}: {summary}".rstrip(), *(f"  {line}" for line in details)]
        return "\n".join(lines) + "\n\n"


class JsonWriter(PredictionWriter):
    suffix, is_machine_readable = ".json", True

    def format_recognition(self, path: Path, recognition: Recognition) -> str:
        values = {task: value.to_dict() for task, value in recognition.predictions.items()}
        return json.dumps({"path": str(path), **values}, ensure_ascii=False) + "\n"


class CsvWriter(PredictionWriter):
    suffix, is_machine_readable = ".csv", True

    def __init__(self, recognizer: "Recognizer", output_directory: Path | None, plot: bool) -> None:
        super().__init__(recognizer, output_directory, plot)
        task_types = recognizer.predictor.task_types.values()
        extra_columns = dict.fromkeys(name for type_ in task_types for name in type_.csv_columns)
        self.columns = ["kind", "start", "end", "label", *extra_columns]
        self.header = _format_rows([["path", "task", *self.columns]])

    def format_recognition(self, path: Path, recognition: Recognition) -> str:
        return _format_rows(
            [str(path), task, *map(row.get, self.columns)]
            for task, prediction in recognition.predictions.items()
            for row in prediction.to_rows(recognition.duration)
        )


class TextGridWriter(PredictionWriter):
    """Always saves a file, and prints its path."""

    suffix = ".TextGrid"

    def format_recognition(self, path: Path, recognition: Recognition) -> str:
        extent = {"xmin": 0, "xmax": recognition.duration}
        tiers = [
            {
                "class": INTERVAL_TIER,
                "name": name,
                "entries": [Interval(start, end, label or "") for start, end, label in segments],
                **extent,
            }
            for name, segments in recognition.tiers.items()
        ]
        return str(getTextgridAsStr({"tiers": tiers, **extent}, "long_textgrid", False))

    def write_text(self, file: InputFile, text: str) -> None:
        sys.stdout.write(f"{self.save_text(file, text)}\n")


WRITERS: dict[str, type[PredictionWriter]] = {
    "table": TableWriter,
    "json": JsonWriter,
    "csv": CsvWriter,
    "textgrid": TextGridWriter,
}


def _format_rows(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    write_rows(text, rows)
    return text.getvalue()
