"""Downloading the open corpora that have a direct URL."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import pooch
import requests
from rich.progress import Progress

from mtlspeech.corpora.readers.acted import EmoDbReader, RavdessReader
from mtlspeech.corpora.readers.hillenbrand import HillenbrandReader
from mtlspeech.errors import InputError
from mtlspeech.utils.console import build_progress_bar
from mtlspeech.utils.storage import build_directory_once

MAX_EXTRACTED_BYTES = 4_000_000_000
CREDIT_FILE_NAME = "MTLSPEECH_CREDIT.txt"


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str | None
    """As `algorithm:digest`."""
    license: str
    citation: str
    reader_name: str

    @property
    def credit(self) -> str:
        return f"Licence: {self.license}\nCite: {self.citation}"


ARCHIVES = {
    "timit-sample": Archive(
        "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/timit.zip",
        "sha256:666c6650fb054001e2e1d9aa9b1889fc46629a0081ced7049686c2a598326668",
        "CC BY-NC-SA; copyright Linguistic Data Consortium",
        "Garofolo et al. 1993, TIMIT Acoustic-Phonetic Continuous Speech Corpus (LDC93S1); "
        "the sample that NLTK distributes",
        "timit",
    ),
    "emodb": Archive(
        "https://zenodo.org/records/7447302/files/emodb.zip",
        None,
        EmoDbReader.license,
        "Burkhardt et al. 2005, A Database of German Emotional Speech, Interspeech",
        "emodb",
    ),
    "ravdess": Archive(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip",
        "md5:bc696df654c87fed845eb13823edef8a",
        RavdessReader.license,
        "Livingstone and Russo 2018, The Ryerson Audio-Visual Database of Emotional Speech and "
        "Song (RAVDESS), PLoS ONE 13(5)",
        "ravdess",
    ),
    "hillenbrand": Archive(
        "https://github.com/santiagobarreda/hillenbrand_et_al_1995/raw/"
        "6dd44decc8ef5b537cbb54732a3b00c8fa652e65/h95-alldata.zip",
        "sha256:2560548591e3a726c88549b6dc9d226995616c26874d601c69fee8b9eee9d730",
        HillenbrandReader.license,
        "Hillenbrand, Getty, Clark and Wheeler 1995, Acoustic Characteristics of American English "
        "Vowels, Journal of the Acoustical Society of America 97(5)",
        "hillenbrand",
    ),
}


def fetch_archive(archive: Archive, output_directory: Path) -> None:
    """Download, verify and extract `archive`. `output_directory` is created atomically."""
    if output_directory.exists():
        raise InputError(f"{output_directory}: already exists; move it, or choose another DIR")

    def fill_directory(directory: Path) -> None:
        zip_path = directory / ".download"
        _download_file(archive.url, zip_path, output_directory.name)
        _verify_checksum(zip_path, archive)
        _extract_zip(zip_path, directory, archive.url)
        for nested_path in list(directory.rglob("[!.]*.zip")):  # Hillenbrand has one per group
            _extract_zip(nested_path, nested_path.with_suffix(""), archive.url)
        (directory / CREDIT_FILE_NAME).write_text(archive.credit + "\n", encoding="utf-8")

    build_directory_once(output_directory, fill_directory)


@dataclass
class _ProgressAdapter:
    """Implements the tqdm methods that pooch calls, on a Rich progress bar in megabytes."""

    bar: Progress
    total: int = 0
    received_bytes: int = 0

    def update(self, byte_count: int) -> None:
        self.received_bytes += byte_count
        completed, total = round(self.received_bytes / 1e6), round(self.total / 1e6) or None
        self.bar.update(self.bar.task_ids[0], completed=completed, total=total)

    def reset(self) -> None:
        if self.total:  # pooch then calls `update(total)`
            self.received_bytes = 0

    def close(self) -> None:
        self.bar.refresh()


def _download_file(url: str, output_path: Path, description: str) -> None:
    with build_progress_bar() as bar:
        bar.add_task(description, total=None, note="MB")
        downloader = pooch.HTTPDownloader(progressbar=_ProgressAdapter(bar), chunk_size=1 << 16)
        try:
            downloader(url, str(output_path), None)
        except requests.HTTPError as error:
            status = str(error).partition(" for url")[0]
            raise InputError(f"{url}: the server returned {status}") from error
        except requests.exceptions.ChunkedEncodingError as error:
            raise InputError(f"{url}: the download was interrupted; try again") from error
        except (requests.ConnectionError, requests.Timeout) as error:
            raise InputError(f"{url}: no response; check the network, or give --url") from error
        except requests.RequestException as error:
            raise InputError(f"{url}: not a valid HTTP URL") from error


def _verify_checksum(path: Path, archive: Archive) -> None:
    if archive.checksum:
        algorithm, expected = archive.checksum.split(":")
        if (actual := pooch.file_hash(str(path), algorithm)) != expected:
            raise InputError(
                f"{archive.url}: the {algorithm} checksum is {actual}; expected {expected}"
            )


def _extract_zip(zip_path: Path, directory: Path, url: str) -> None:
    """Extract and delete `zip_path`. zipfile creates no links, so checking names is sufficient."""
    try:
        with zipfile.ZipFile(zip_path) as zip_file:
            for name in zip_file.namelist():
                if not (directory / name).resolve().is_relative_to(directory.resolve()):
                    raise InputError(f"{url}: {name!r} is outside the output directory")
            if (size := sum(info.file_size for info in zip_file.infolist())) > MAX_EXTRACTED_BYTES:
                raise InputError(
                    f"{url}: extracts to {size / 1e9:.1f} GB; "
                    f"the limit is {MAX_EXTRACTED_BYTES / 1e9:.0f} GB"
                )
            zip_file.extractall(directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{url}: not a valid zip archive ({error})") from error
    zip_path.unlink()
