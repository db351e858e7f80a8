"""`mtlspeech download`: fetch an open corpus."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from mtlspeech.corpora.download import ARCHIVES, CREDIT_FILE_NAME, fetch_archive
from mtlspeech.utils.console import handle_command_errors, stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="mtlspeech download",
        description="Fetch an open corpus into DIR/CORPUS.",
        epilog="CREMA-D is a Git LFS clone of https://github.com/CheyneyComputerScience/CREMA-D. "
        "The full TIMIT and IEMOCAP are licensed from their publishers.",
    )
    parser.add_argument("corpus", choices=ARCHIVES, metavar="CORPUS", help=", ".join(ARCHIVES))
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--url", help="the URL of a mirror of the archive")
    arguments = parser.parse_args()

    archive = ARCHIVES[arguments.corpus]
    root = arguments.directory.expanduser() / arguments.corpus
    with handle_command_errors():
        stdout.print(archive.credit)
        if (root / CREDIT_FILE_NAME).exists():
            stdout.print(f"Already in {root}")
        else:
            fetch_archive(replace(archive, url=arguments.url or archive.url), root)
            verification = (
                "its checksum matches" if archive.checksum else "no checksum is published"
            )
            stdout.print(f"Saved in {root}; {verification}")
        command = ["mtlspeech", "describe", archive.reader_name, str(root.absolute())]
        stdout.print(f"To inspect it: {shlex.join(command)}")


if __name__ == "__main__":
    main()
