"""Listing a corpus's files, normalizing their names, and reading label files."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from mtlspeech.errors import InputError

MAX_LABEL_FILE_BYTES = 64_000_000
# In order of preference, for a recording that exists in several formats.
_EXTENSIONS = "wav sph nist flac aiff aif aifc caf w64 rf64 au snd ogg oga opus mp3"
AUDIO_SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS.split())
_SUFFIX_PATTERN = re.compile(rf"(\.({_EXTENSIONS.replace(' ', '|')}))*\.[^.]*$", re.IGNORECASE)


def list_visible_files(root: Path) -> list[Path]:
    """Return the files below `root` in sorted order, without hidden files and macOS metadata."""
    if not root.is_dir():
        raise InputError(f"{root}: {'not a directory' if root.exists() else 'no such directory'}")
    return list(_walk_directory(root, set()))


def _walk_directory(directory: Path, visited: set[str]) -> Iterator[Path]:
    real_path = os.path.realpath(directory)
    if real_path in visited:  # a symbolic link into the tree
        return
    visited.add(real_path)
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found"):
            continue
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, visited)
        else:
            yield directory / entry.name


def get_recording_name(path: Path) -> str:
    """Return the name without suffixes: `SA1` for `SA1.PHN`, and for Kaggle's `SA1.WAV.wav`."""
    return normalize_unicode(_SUFFIX_PATTERN.sub("", path.name))


def filter_by_suffix(files: Iterable[Path], suffix: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() == suffix]


def get_format_rank(path: Path) -> int:
    """Return the preference for an audio file's format; lower is better."""
    return AUDIO_SUFFIXES.index(path.suffix.lower())


def select_audio_files(files: Iterable[Path]) -> list[Path]:
    """Return one audio file per directory and recording name, preferred formats first."""
    audio_paths = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    audio_paths.sort(key=lambda path: (get_format_rank(path), path.name.count(".")))
    selected: dict[tuple[Path, str], Path] = {}
    for path in audio_paths:
        selected.setdefault((path.parent, get_recording_name(path).lower()), path)
    return list(selected.values())


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC; macOS stores Korean and accented file names in NFD.

    Also decodes the surrogate escapes that Python uses for such names outside a UTF-8 locale.
    """
    if text.isascii():
        return text
    decoded = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", decoded)


def find_confusable_names(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the first two names that differ only in case, width or a final period."""
    name_by_key: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first_name := name_by_key.setdefault(key, name)) != name:
            return first_name, name
    return None


class UnicodePathMatcher:
    """Matches paths to files whose names have another normalization form. Caches listings."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def match_path(self, path: Path) -> Path:
        if str(path).isascii() or os.path.lexists(path):
            return path
        directory = self.match_path(path.parent)
        if directory not in self._listings:
            names = [entry.name for entry in directory.iterdir()] if directory.is_dir() else []
            self._listings[directory] = {normalize_unicode(name): name for name in names}
        name = normalize_unicode(path.name)
        return directory / self._listings[directory].get(name, os.fsdecode(name.encode()))


def resolve_path(text: str) -> Path:
    """Return an absolute path. A link to a file is kept: a manifest's paths are relative to it."""
    path = UnicodePathMatcher().match_path(Path(os.path.expanduser(text)).absolute())
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def check_file_size(path: Path, max_bytes: int = MAX_LABEL_FILE_BYTES) -> None:
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"{path}: has {size / 1e6:,.0f} MB; the limit is {max_bytes / 1e6:.0f} MB")


def iterate_label_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each non-blank line of a label file."""
    check_file_size(path)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text")
    for line_number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield line_number, line.strip()
