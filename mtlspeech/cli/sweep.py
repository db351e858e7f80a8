"""Running a command's jobs through Hydra, and reporting their outcomes."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any, ClassVar
from uuid import uuid4

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mtlspeech.cli.job import Job
from mtlspeech.cli.overrides import (
    CONFIG_DIRECTORY,
    format_group_choices,
    format_hydra_error,
    normalize_override,
    register_resolver,
    reject_shadowed_files,
)
from mtlspeech.cli.signals import Stopped, exit_with_parent, raise_on_signals
from mtlspeech.corpora.corpus import Corpus
from mtlspeech.errors import InputError, format_error
from mtlspeech.reporting.tables import FinishedRun
from mtlspeech.runs.results import OUTCOME, RESULTS, Outcome, Results
from mtlspeech.utils.console import (
    format_command,
    handle_command_errors,
    is_override,
    show_error,
    split_overrides,
    stderr,
    stdout,
)
from mtlspeech.utils.runtime import keep_freed_memory
from mtlspeech.utils.storage import read_record

log = logging.getLogger("mtlspeech")
MAX_ERROR_LINES = 40
SummaryPrinter = Callable[[Sequence[FinishedRun], Path], None]


class UnrecordedError(Exception):
    """A job failed to save its outcome. Hydra raises this again once all jobs have ended."""


class OutputDirectory(Callback):
    """Records the command's output directory, also where a launcher runs no job in this process."""

    setting: ClassVar[tuple[str, Path] | None] = None
    """The key that selects the directory, and its value."""

    @classmethod
    def record_setting(cls, hydra_config: HydraConf) -> None:
        mode = "sweep" if hydra_config.mode == RunMode.MULTIRUN else "run"
        cls.setting = f"hydra.{mode}.dir", Path(getattr(hydra_config, mode).dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.record_setting(config.hydra)


@dataclass
class Sweep:
    """The jobs of one command. A failed job is reported at once, and the others continue."""

    name: str
    """Of the command, and of its config file."""
    run_job: Callable[[Job], None]
    arguments: list[str] = field(default_factory=lambda: sys.argv[1:])
    sweep_id: str = field(default_factory=lambda: uuid4().hex)
    main_pid: int = field(default_factory=os.getpid)
    printed_messages: set[str] = field(default_factory=set)
    corpus_cache: dict[str, Corpus] = field(default_factory=dict)

    def main(self, print_summary: SummaryPrinter) -> None:
        """Run the jobs, print their summary, and exit."""
        register_resolver("choices", format_group_choices)
        if self.arguments in (["--help"], ["-h"]):
            print(self._format_help())
            return
        # Hydra rejects a flag between overrides.
        sys.argv[1:] = map(normalize_override, sorted(self.arguments, key=is_override))
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and we print a shorter message
        logging.raiseExceptions = False  # a full disk gets one message, not one for each record
        OutputDirectory.setting = None
        with handle_command_errors():
            try:
                with raise_on_signals():
                    is_recorded = self._launch_jobs()
                    failure_count = self._report_outcomes(print_summary)
            except Stopped as stop:
                note = (
                    "Jobs that submitit has started continue. " if "submitit" in sys.modules else ""
                )
                stderr.print(f"\nStopped. {note}{self._format_resume_hint()}")
                sys.exit(stop.exit_status)
        sys.exit(0 if is_recorded and not failure_count else 1)

    def _format_help(self) -> str:
        """Fill in the help template. Hydra would first list every config group, which is slow."""
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            config = hydra.compose(self.name, return_hydra_config=True)
        settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        return Template(config.hydra.help.template).substitute(CONFIG=OmegaConf.to_yaml(settings))

    def _launch_jobs(self) -> bool:
        """Return whether every job saved its outcome."""
        try:
            hydra.main(str(CONFIG_DIRECTORY), self.name, version_base="1.3")(self._execute_job)()
        except UnrecordedError:
            return False
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise InputError(format_hydra_error(error)) from error
        except Exception as error:  # a disk error, or a launcher that lost a worker
            raise InputError(_format_cause(error), hint=self._format_resume_hint()) from error
        return True

    def _execute_job(self, config: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        OutputDirectory.record_setting(hydra_config)
        overrides = list(hydra_config.overrides.task)
        job = Job(
            config,
            split_overrides(overrides),
            Path(hydra_config.runtime.output_dir),
            in_sweep=hydra_config.mode == RunMode.MULTIRUN,
            printed_messages=self.printed_messages,
            corpus_cache=self.corpus_cache,
        )
        if os.getpid() != self.main_pid:
            stderr.is_interactive = False  # concurrent progress bars would overwrite each other
            exit_with_parent(self.main_pid)
            keep_freed_memory()
        error = self._attempt_job(job, hydra_config)
        outcome = Outcome(
            sweep=self.sweep_id,
            number=hydra_config.job.num if job.in_sweep else 0,
            flags=[argument for argument in self.arguments if not is_override(argument)],
            overrides=overrides,
            error=error,
        )
        gc.collect()  # a Trainer's reference cycles hold its features and weights
        try:
            if job.is_global_zero:
                outcome.save(job.run_directory)
        except OSError as save_error:
            if not error:
                show_error(save_error)
            raise UnrecordedError from None
        if error and not job.is_global_zero:
            raise UnrecordedError

    def _attempt_job(self, job: Job, hydra_config: HydraConf) -> str | None:
        """Run the job. If it fails, print the error and return its first line."""
        log_name = f"{hydra_config.job.name}.log"
        try:
            reject_shadowed_files(hydra_config)
            self.run_job(job)
        except (InputError, OSError) as error:
            log.error("%s", error)
            failure = _truncate_error(error, job.run_directory / log_name)
        except Exception as error:  # Hydra would report it only when the sweep ends
            log.exception("the job crashed")
            hint = f"{job.run_directory / log_name} has the traceback"
            failure = InputError(_format_cause(error), hint)
        else:
            return None
        message = format_error(failure)
        is_repeated = message in self.printed_messages
        if job.in_sweep:
            status = "failed in the same way" if is_repeated else "failed"
            stderr.print(f"{job.run_directory.name} {status}")
        if not is_repeated:
            self.printed_messages.add(message)
            show_error(failure)
        return message.partition("\n")[0]

    def _report_outcomes(self, print_summary: SummaryPrinter) -> int:
        """Summarize the finished jobs, and return the number of failed ones."""
        if not OutputDirectory.setting:  # no job ran, as with `--cfg job`
            return 0
        _, directory = OutputDirectory.setting
        stored = ((path.parent, read_record(path, Outcome)) for path in directory.rglob(OUTCOME))
        jobs = [(run, outcome) for run, outcome in stored if outcome.sweep == self.sweep_id]
        finished_runs = [
            FinishedRun(
                run, split_overrides(outcome.overrides), read_record(run / RESULTS, Results)
            )
            for run, outcome in sorted(jobs, key=lambda job: job[1].number)
            if not outcome.error
        ]
        if finished_runs:
            print_summary(finished_runs, directory)
            stdout.print(f"Saved in {directory}")
        failure_count = len(jobs) - len(finished_runs)
        if failure_count and len(jobs) > 1:
            show_error(f"{failure_count} of {len(jobs)} jobs failed")
        return failure_count

    def _format_resume_hint(self) -> str:
        if not OutputDirectory.setting:
            return ""
        key, directory = OutputDirectory.setting
        others = (argument for argument in self.arguments if not argument.startswith(f"{key}="))
        arguments = [*sorted(others, key=is_override), f"{key}={directory}"]
        return f"To continue:\n{format_command(self.name, arguments)}"


def _format_cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return format_error(error)
    return f"{type(error).__name__}: {format_hydra_error(error)}"


def _truncate_error(error: Exception, log_path: Path) -> Exception:
    """Shorten a long list of faulty files; a clone without Git LFS has thousands."""
    lines = str(error).splitlines()
    if not isinstance(error, InputError) or len(lines) <= MAX_ERROR_LINES:
        return error
    shown_lines = lines[: MAX_ERROR_LINES // 2]
    footer = f"and {len(lines) - len(shown_lines):,} more; {log_path} names them all"
    return InputError("\n".join([*shown_lines, footer]), error.hint)
