"""Atomic writes, content hashes, and JSON files with a pydantic schema."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TextIO, TypeVar, get_args
from uuid import uuid4

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from mtlspeech.errors import InputError
from mtlspeech.utils.runtime import get_worker_count


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block exits without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of `open_atomic` that a killed process left."""
    for path in directory.rglob(f".{'[0-9a-f]' * 32}.partial"):
        path.unlink()


@contextmanager
def open_atomic_text(path: Path) -> Iterator[TextIO]:
    with open_atomic(path) as file:
        text_file = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text_file
        text_file.detach()


def build_directory_once(directory: Path, build: Callable[[Path], None]) -> None:
    """Create `directory` with `build` unless it exists. Concurrent callers wait for the first."""
    if directory.exists():
        return
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if directory.exists():
            return
        # The name is hidden, so that corpus readers skip it.
        partial_path = directory.with_name(f".{directory.name}.partial")
        shutil.rmtree(partial_path, ignore_errors=True)  # left by a killed process
        partial_path.mkdir()
        try:
            build(partial_path)
            partial_path.rename(directory)
        finally:
            shutil.rmtree(partial_path, ignore_errors=True)


def compute_fingerprint(*values: object) -> str:
    """Return 20 hex digits of the SHA-256 of `values` as JSON, with `str` for other types."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:20]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hex."""
    return _hash_file_version(path, get_file_version(path))


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Return `hash_file` by path. Reading and hashing release the GIL, so threads help."""
    unique_paths, worker_count = list(dict.fromkeys(paths)), get_worker_count()
    shards = (unique_paths[index::worker_count] for index in range(worker_count))
    with ThreadPoolExecutor(worker_count) as pool:
        results = pool.map(lambda shard: [(path, hash_file(path)) for path in shard], shards)
        return dict(chain.from_iterable(results))


@cache  # every job of a sweep hashes the same files
def _hash_file_version(path: Path, version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_version(path: Path) -> tuple[int, int, int]:
    """Return a key that changes with the file, even if its modification time was restored."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


Record = TypeVar("Record", bound=BaseModel)


def save_record(path: Path, record: BaseModel) -> None:
    with open_atomic_text(path) as file:
        file.write(record.model_dump_json(indent=2) + "\n")


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged; it is not JSON") from error


def read_record(path: Path, schema: type[Record]) -> Record:
    """Read a file in any of the formats that the schema's `format` literal lists."""
    values = read_json(path)
    stored_format = values.get("format") if isinstance(values, dict) else None
    latest_format = max(get_args(schema.model_fields["format"].annotation))
    if isinstance(stored_format, int) and stored_format > latest_format:
        raise InputError(
            f"{path}: made by a newer mtlspeech (format {stored_format}, and this one reads "
            f"{latest_format}); upgrade mtlspeech"
        )
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "top level"
        raise InputError(f"{path}: damaged; {key}: {fault['msg']}") from error
