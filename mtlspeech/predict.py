"""`mtlspeech predict`: run a trained model on recordings."""

import argparse
import sys
from pathlib import Path

from mtlspeech.inference.writers import WRITERS
from mtlspeech.tasks.predictions import DEFAULT_WINDOW
from mtlspeech.utils.console import add_model_arguments, handle_command_errors


def main() -> None:
    arguments = _build_parser().parse_intermixed_args()
    with handle_command_errors():
        from mtlspeech.inference.recognizer import Recognizer  # help imports no torch

        recognizer = Recognizer.load(
            arguments.run,
            arguments.window,
            arguments.whole,
            device=arguments.device,
            trust_code=arguments.trust_code,
        )
        writer = WRITERS[arguments.format](recognizer, arguments.out, arguments.plot)
        sys.exit(1 if writer.predict_files(arguments.audio) else 0)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtlspeech predict",
        description="Give every task's prediction for each recording.",
        epilog="No file is overwritten: if its name is taken, the new file gets a number.",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "audio", type=Path, nargs="+", metavar="AUDIO", help="files and directories"
    )
    parser.add_argument("--format", choices=WRITERS, default="table", help="default: table")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="save a file for each recording here; TextGrids and plots default to predictions/",
    )
    parser.add_argument("--plot", action="store_true", help="draw spectrograms with predictions")
    parser.add_argument(
        "--window",
        type=float,
        default=DEFAULT_WINDOW,
        metavar="SECONDS",
        help="for labels over time; default: %(default)s",
    )
    parser.add_argument(
        "--whole", action="store_true", help="for a vowel model: each file is one trimmed vowel"
    )
    return parser


if __name__ == "__main__":
    main()
