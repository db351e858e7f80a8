"""`mtlspeech train`: train a network, or a sweep of them, and test it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mtlspeech.api import run_training_job
from mtlspeech.cli.compose import format_run_name
from mtlspeech.cli.overrides import register_resolver
from mtlspeech.cli.sweep import Sweep
from mtlspeech.reporting.formats import render_sections
from mtlspeech.reporting.sections import Report
from mtlspeech.reporting.tables import FinishedRun, describe_protocols, render_score_table
from mtlspeech.utils.console import format_command, stdout


def print_summary(runs: Sequence[FinishedRun], output_directory: Path) -> None:
    stdout.print(render_score_table(runs))
    if runs[0].directory == output_directory:  # a single job
        stdout.print("", *describe_protocols([runs[0].results]), sep="\n")
    else:
        stdout.print(render_sections(Report.from_directories([output_directory]).summary))
        command = format_command("report", [str(output_directory)])
        stdout.print(f"\nFor figures and files: {command}")


def main() -> None:
    register_resolver("run_name", format_run_name)
    Sweep("train", partial(run_training_job, is_command=True)).main(print_summary)


if __name__ == "__main__":
    main()
