"""`mtlspeech describe`: print a corpus's statistics and splits, or its manifest."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from mtlspeech.corpora.corpus import Corpus, check_classes
from mtlspeech.corpora.readers import build_reader, get_readers
from mtlspeech.corpora.readers.manifest import write_manifest
from mtlspeech.corpora.splits import Partition, SplitMethod, SplitRequest, check_fold, split_tasks
from mtlspeech.errors import InputError, validate_config
from mtlspeech.reporting.corpus import render_corpus
from mtlspeech.utils.console import handle_command_errors, stderr, stdout, use_utf8_output

EXAMPLES = """examples:
  mtlspeech describe timit /data/TIMIT
  mtlspeech describe iemocap /data/IEMOCAP improvised_only=true fold=2
  mtlspeech describe csv clips.csv columns.label=mood encoding=cp949
  mtlspeech describe emodb /data/emodb --csv > emodb.csv
"""


class DescribeOptions(BaseModel):
    """The settings that do not belong to the reader."""

    split: SplitMethod = "speaker"
    fold: NonNegativeInt = 0
    skip_faulty: bool = False


def main() -> None:
    arguments = _build_parser().parse_intermixed_args()
    with handle_command_errors():
        settings = _parse_settings(arguments.settings)
        options = validate_config(DescribeOptions, settings)
        check_fold(options.fold, [options.split])
        reader_settings = {
            key: value for key, value in settings.items() if key not in DescribeOptions.model_fields
        }
        reader = build_reader(arguments.corpus, reader_settings | {"root": arguments.root})
        corpus = reader.read(options.skip_faulty)
        check_classes(corpus)
        if arguments.csv:
            _print_manifest(corpus)
        else:
            stdout.print(render_corpus(corpus, _try_split_corpus(corpus, options)))


def _build_parser() -> argparse.ArgumentParser:
    readers = get_readers()
    models: dict[str, type[BaseModel]] = {"all": DescribeOptions, **readers}
    settings_help = "\n".join(
        f"  {name:13}{' '.join(key for key in model.model_fields if key != 'root')}"
        for name, model in models.items()
    )
    parser = argparse.ArgumentParser(
        prog="mtlspeech describe",
        description="Show what a reader finds in a corpus, and how it would be split.",
        epilog=f"settings:\n{settings_help}\n\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("corpus", choices=readers, metavar="CORPUS", help=", ".join(readers))
    parser.add_argument("root", metavar="ROOT", help="its directory, or for csv the manifest")
    parser.add_argument(
        "settings",
        nargs="*",
        default=[],
        metavar="KEY=VALUE",
        help="as in train, with no task name",
    )
    parser.add_argument("--csv", action="store_true", help="print a manifest for the csv reader")
    return parser


def _parse_settings(overrides: Sequence[str]) -> dict[str, Any]:
    if not overrides:
        return {}
    from mtlspeech.cli.overrides import parse_overrides  # Hydra is slow to import

    return parse_overrides(overrides)


def _try_split_corpus(corpus: Corpus, options: DescribeOptions) -> Partition | str:
    """Return the corpus's partition, or the message that explains why it has none."""
    try:
        request = SplitRequest(corpus, options.split, prefix="")
        return split_tasks({corpus.name: [request]}, options.fold)[corpus.name]
    except InputError as error:
        return str(error).removeprefix(f"{corpus.location}: ")


def _print_manifest(corpus: Corpus) -> None:
    for fault in corpus.faults:
        stderr.print(f"skipped {fault}")
    use_utf8_output()
    write_manifest(sys.stdout, corpus.utterances)
    sys.stdout.flush()


if __name__ == "__main__":
    main()
