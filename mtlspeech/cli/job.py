"""One job of a command: skipping it if it is finished, or else running it in its directory."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mtlspeech.corpora.corpus import Corpus
from mtlspeech.runs.directory import (
    check_stored_run,
    find_matching_run,
    has_run,
    initialize_directory,
    is_finished,
    list_last_checkpoints,
    lock_directory,
)
from mtlspeech.runs.identity import Identity
from mtlspeech.utils.console import stderr, stdout


@dataclass
class Job:
    config: DictConfig
    overrides: Mapping[str, object]
    """The values that the user set, by dotted key."""
    run_directory: Path
    in_sweep: bool = False
    printed_messages: set[str] = field(default_factory=set)
    """Shared by the jobs of a sweep, as is `corpus_cache`."""
    corpus_cache: dict[str, Corpus] = field(default_factory=dict)
    is_global_zero: bool = True
    """Of the processes that a cluster starts for one job, only rank 0 writes to its directory."""

    def print_once(self, text: str, style: str | None = None) -> None:
        if self._record_message(text):
            stdout.print(text, style=style)

    def warn_once(self, text: str) -> None:
        if self._record_message(text):
            stderr.print(f"warning: {text}", style="yellow")

    def execute_once(
        self,
        config: Mapping[str, Any],
        corpus_digests: dict[str, str],
        train: Callable[[Path], object],
        **checksums: str | None,
    ) -> None:
        """Call `train(run_directory)`, unless the directory holds this job's finished run.

        In the run's identity, `checksums` replace the settings that name a file, such as `init`.
        """
        identity = Identity.from_config({**config, **checksums}, corpus_digests)
        if self.in_sweep and not has_run(self.run_directory):
            self._adopt_matching_run(identity)
        directory = self.run_directory
        check_stored_run(directory, identity)
        if is_finished(directory):
            self.print_once(f"{directory.name} is already finished")
        elif not self.is_global_zero:
            train(directory)
        else:
            with lock_directory(directory):
                check_stored_run(directory, identity)  # another job may have just released the lock
                if is_finished(directory):
                    return
                initialize_directory(directory, identity, config)
                status = " (resuming)" if has_run(directory) else ""
                stdout.print(directory.name + status, style="bold")
                train(directory)
                for checkpoint in list_last_checkpoints(directory):
                    checkpoint.unlink()

    def _record_message(self, text: str) -> bool:
        """Return whether `text` is to be printed: by rank 0, and once for the whole sweep."""
        is_new = text not in self.printed_messages
        self.printed_messages.add(text)
        return self.is_global_zero and is_new

    def _adopt_matching_run(self, identity: Identity) -> None:
        """Move this job and its log to the sweep's run with the same identity, if there is one."""
        if not (directory := find_matching_run(self.run_directory.parent, identity)):
            return
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.FileHandler) and handler.stream is None:
                handler.baseFilename = str(directory / Path(handler.baseFilename).name)
        with suppress(OSError):
            self.run_directory.rmdir()  # Hydra has created it
        self.run_directory = directory
