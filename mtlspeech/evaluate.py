"""`mtlspeech evaluate`: score a trained model on another corpus."""

import argparse

from pydantic import BaseModel

from mtlspeech.corpora.readers import build_reader, get_readers
from mtlspeech.errors import validate_config
from mtlspeech.utils.console import (
    add_model_arguments,
    handle_command_errors,
    stderr,
    stdout,
    use_utf8_output,
)

EXAMPLES = """examples:
  mtlspeech evaluate outputs/RUN emotion ravdess /data/ravdess
  mtlspeech evaluate outputs/RUN emotion csv clips.csv labels={joy:happy} --json
  mtlspeech evaluate outputs/RUN phoneme textgrid /data/speech skip_faulty=true
"""


class Options(BaseModel):
    """The settings that are not the reader's."""

    skip_faulty: bool = False


def main() -> None:
    arguments = _build_parser().parse_intermixed_args()
    with handle_command_errors():
        from mtlspeech.cli.overrides import parse_overrides  # help imports no Hydra

        settings = parse_overrides(arguments.settings)
        skip_faulty = validate_config(Options, settings).skip_faulty
        settings.pop("skip_faulty", None)
        settings = {"classes": "all", **settings, "root": arguments.root}
        corpus = build_reader(arguments.corpus, settings).read(skip_faulty)
        # Imported late, so that bad input is reported before torch loads.
        from mtlspeech.inference.evaluation import evaluate_corpus
        from mtlspeech.reporting.formats import render_sections
        from mtlspeech.reporting.sections import build_evaluation_sections

        result, statistics, faults = evaluate_corpus(
            arguments.run,
            arguments.task,
            corpus,
            skip_faulty,
            arguments.device,
            arguments.trust_code,
        )
        for fault in faults:
            stderr.print(f"skipped {fault}")
        if arguments.json:
            use_utf8_output()
            print(result.model_dump_json(indent=2))
        else:
            sections = build_evaluation_sections(arguments.task, result, statistics)
            stdout.print(render_sections(sections))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtlspeech evaluate",
        description="Score a trained model on a corpus. Classes match by name, "
        "and speakers that the model was trained on are left out.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_model_arguments(parser)
    readers = get_readers()
    parser.add_argument("task", metavar="TASK", help="one of the model's, such as emotion")
    parser.add_argument("corpus", choices=readers, metavar="CORPUS", help=", ".join(readers))
    parser.add_argument("root", metavar="ROOT", help="its directory, or for csv the manifest")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="KEY=VALUE", help="the reader's, as in describe"
    )
    parser.add_argument("--json", action="store_true", help="print a task's entry of results.json")
    return parser


if __name__ == "__main__":
    main()
