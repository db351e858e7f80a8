"""`mtlspeech COMMAND` is `python -m mtlspeech.COMMAND`."""

import argparse
import sys
from importlib import import_module
from types import ModuleType

COMMANDS = {
    "download": "fetch an open corpus",
    "describe": "show what a reader finds in a corpus",
    "train": "train a network, or a sweep of them, and test it",
    "vowels": "train a vowel recogniser on some groups of speakers, and test it on others",
    "report": "combine a sweep's runs, and say whether sharing helped",
    "evaluate": "score a trained model on another corpus",
    "predict": "run a trained model on recordings",
    "export": "write a trained model as one ONNX file",
}


def import_command(name: str) -> ModuleType:
    """Return the module that `python -m mtlspeech.NAME` runs."""
    module = import_module(f"mtlspeech.{name}")
    is_package = hasattr(module, "__path__")
    return import_module(f"{module.__name__}.__main__") if is_package else module


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="mtlspeech", description="One network for several speech tasks."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"mtlspeech {command}"]
    import_command(command).main()


if __name__ == "__main__":
    main()
