"""Terminal input and output: results go to stdout, progress and errors to stderr."""

import io
import os
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from mtlspeech.errors import InputError, format_error
from mtlspeech.utils.runtime import keep_freed_memory, raise_gc_threshold

Item = TypeVar("Item")

# Markup is disabled because paths and labels may contain brackets and colons.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def use_utf8_output() -> None:
    """Make stdout independent of the locale, for machine-readable output. Commands only."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")


def build_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def build_progress_bar() -> Progress:
    """Return a progress bar. Each of its tasks needs a `note` field, shown as a suffix."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=stderr,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # piped results must not be redirected to stderr
    )


def iterate_with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    with build_progress_bar() as bar:
        task = bar.add_task(description, total=total, note="")
        for item in items:
            yield item
            bar.advance(task)


def show_error(error: object) -> None:
    """Print each line of the message with an `error:` prefix, and then any hint."""
    for line in format_error(error).splitlines():
        stderr.print(f"error: {line}", style="red")
    if isinstance(error, InputError) and error.hint:
        stderr.print(f"hint: {error.hint}")


@contextmanager
def handle_command_errors() -> Iterator[None]:
    """Configure the process for a command, and exit without a traceback on an expected error.

    The settings are not restored, so the Python API must not use this.
    """
    raise_gc_threshold()
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, closed stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError) as error:
        show_error(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def format_command(name: str, arguments: Iterable[str]) -> str:
    """Return a shell command line that uses the same entry point as this process."""
    is_script = sys.argv[0].startswith("mtlspeech ")
    prefix = ["mtlspeech", name] if is_script else [sys.orig_argv[0], "-m", f"mtlspeech.{name}"]
    return shlex.join([*prefix, *arguments])


def is_override(argument: str) -> bool:
    """Return whether `argument` is a Hydra override, not a flag or a flag's value."""
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Return the value of each `key=value` override by its key, without any leading `+`."""
    pairs = (override.lstrip("+").partition("=") for override in overrides)
    return {key: value for key, _, value in pairs}


def add_model_arguments(parser: ArgumentParser, has_device: bool = True) -> None:
    """Add the positional RUN, `--trust-code` and `--device`."""
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="a run directory, or its model directory"
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="import the custom trunk that the model names"
    )
    if has_device:
        parser.add_argument(
            "--device", default="auto", help="cpu, cuda or cuda:N; default: a GPU if there is one"
        )
