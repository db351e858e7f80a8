"""`mtlspeech report`: combine a sweep's runs, and compare shared with separate networks."""

import argparse
from pathlib import Path

from mtlspeech.errors import InputError
from mtlspeech.utils.console import handle_command_errors, stdout


def main() -> None:
    arguments = _build_parser().parse_intermixed_args()
    with handle_command_errors():
        # Imported late, so that --help does not load numpy, nor the tables wait for matplotlib.
        from mtlspeech.reporting.formats import render_sections
        from mtlspeech.reporting.sections import Report

        report = Report.from_directories(arguments.sweeps, arguments.split, arguments.baseline)
        stdout.print(render_sections(report.summary + report.details))
        if not report.systems:
            raise InputError(f"{arguments.sweeps[0]}: no run has finished")
        from mtlspeech.reporting.output import HTML_FILE, save_report

        name = "report-combined" if len(arguments.sweeps) > 1 else "report"
        if arguments.split == "validation":
            name += "-validation"
        output_directory = arguments.out or arguments.sweeps[0] / name
        save_report(report, output_directory)
        stdout.print(f"\nSaved {output_directory / HTML_FILE}, with Markdown, LaTeX and CSV files")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtlspeech report",
        description="Combine a sweep's seeds and folds, and test whether sharing helped.",
    )
    parser.add_argument("sweeps", type=Path, nargs="+", metavar="SWEEP", help="directories of runs")
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="compare with the runs that match, such as net=sref3; "
        "default: each shared network with its separate counterpart",
    )
    parser.add_argument(
        "--split",
        choices=("test", "validation"),
        default="test",
        help="use validation to select settings; default: test",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: the directory report in the first SWEEP"
    )
    return parser


if __name__ == "__main__":
    main()
