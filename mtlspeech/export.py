"""`mtlspeech export`: write a trained model as one ONNX file."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from mtlspeech.errors import InputError
from mtlspeech.utils.console import add_model_arguments, handle_command_errors, stdout
from mtlspeech.utils.storage import open_atomic


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="mtlspeech export",
        description="Write one ONNX file, from 16 kHz mono samples to each task's probabilities.",
    )
    add_model_arguments(parser, has_device=False)
    parser.add_argument("output_path", type=Path, metavar="FILE.onnx")
    arguments = parser.parse_args()
    with handle_command_errors():
        if arguments.output_path.suffix.lower() != ".onnx":
            raise InputError(f"{arguments.output_path}: the name should end in .onnx")
        if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
            raise InputError("export needs its extra: pip install 'mtlspeech[export]'")
        from mtlspeech.inference.onnx import export_onnx  # help imports no torch
        from mtlspeech.models.model import Model

        model = Model.load(arguments.run, arguments.trust_code)
        with open_atomic(arguments.output_path) as file:
            file.write(export_onnx(model))
        stdout.print(f"Saved {arguments.output_path}: waveform to {', '.join(model.card.tasks)}")


if __name__ == "__main__":
    main()
