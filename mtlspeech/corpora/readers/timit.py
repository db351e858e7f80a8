"""TIMIT (Garofolo et al. 1993): the full release, and the sample that NLTK distributes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from mtlspeech.corpora.corpus import SEXES, SILENCE, Segment, Split, Utterance
from mtlspeech.corpora.files import (
    filter_by_suffix,
    get_recording_name,
    iterate_label_lines,
    list_visible_files,
    select_audio_files,
)
from mtlspeech.corpora.readers.base import FrameReader, UtteranceCollector
from mtlspeech.errors import InputError

LABEL_RATE = 16_000  # .PHN times count samples at this rate

# Lee and Hon 1989: 61 labels fold into these 38 and silence. The glottal stop has no class.
_FOLDED_PHONES = (
    "aa ae ah aw ay b ch d dh dx eh er ey f g hh ih iy jh k l m n ng ow oy p r s sh t th uh uw "
    "v w y z"
)
_SILENCE_PHONES = "bcl dcl gcl pcl tcl kcl epi h# pau"
FOLDING: dict[str, str | None] = {
    **{phone: phone for phone in _FOLDED_PHONES.split()},
    **dict.fromkeys(_SILENCE_PHONES.split(), SILENCE),
    **{"ao": "aa", "ax": "ah", "ax-h": "ah", "axr": "er", "el": "l", "em": "m", "en": "n"},
    **{"nx": "n", "eng": "ng", "hv": "hh", "ix": "ih", "ux": "uw", "zh": "sh", "q": None},
}

_CORE_TEST = (
    "felc0 mdab0 mwbt0 fpas0 mtas1 mwew0 fpkt0 mjmp0 mlnt0 fjlm0 mlll0 mtls0 "
    "fnlp0 mbpm0 mklt0 fmgd0 mcmj0 mjdh0 fdhc0 mgrt0 mnjm0 fmld0 mjln0 mpam0"
)
_DEVELOPMENT = (
    "faks0 fdac1 fjem0 mjsw0 mreb0 mgwt0 mjar0 mmdb1 mmdm2 mpdf0 fcmh0 fkms0 mbdg0 mbwm0 mcsh0 "
    "mgjf0 mglb0 mmjr0 mmwh0 mrtk0 mtaa0 mtdt0 mthc0 mwjg0 fadg0 fdms0 fedw0 fgjd0 fjmg0 fnmr0 "
    "frew0 fsem0 mbns0 mdls0 mroa0 mteb0 fcal1 fmah0 mrws1 fdrw0 mjfc0 mrjr0 fmml0 mdlf0 mdvc0 "
    "mers0 mrcs0 mrjm4 fjsj0 majc0"
)
CORE_TEST_SPEAKERS = tuple(_CORE_TEST.split())
DEVELOPMENT_SPEAKERS = tuple(_DEVELOPMENT.split())
SPEAKER_COUNTS = {
    "train": 462,
    "validation": len(DEVELOPMENT_SPEAKERS),
    "test": len(CORE_TEST_SPEAKERS),
}
_HELD_OUT_SPLITS: dict[str, Split] = {
    **dict.fromkeys(DEVELOPMENT_SPEAKERS, "validation"),
    **dict.fromkeys(CORE_TEST_SPEAKERS, "test"),
}


class TimitReader(FrameReader, frozen=True):
    name = "timit"
    license = "LDC93S1 user agreement; the NLTK sample is CC BY-NC-SA"
    expected_files = "files such as TRAIN/DR1/FCJF0/SX37.PHN or dr1-fvmh0/sx26.phn"
    split_advice = "To split the speakers of only TRAIN or TEST, set {}root to that directory."

    include_sa: bool = False
    """Keep SA1 and SA2. Every speaker reads them, so their text is in every split."""

    def get_published_counts(self) -> Mapping[str, int]:
        sentence_count = 10 if self.include_sa else 8
        return {split: sentence_count * count for split, count in SPEAKER_COUNTS.items()}

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        files = list_visible_files(self.root)
        audio_paths = {
            (path.parent, get_recording_name(path).lower()): path
            for path in select_audio_files(files)
        }
        for label_path in filter_by_suffix(files, ".phn"):
            sentence = get_recording_name(label_path).lower()
            speaker = re.sub(r"^dr\d-", "", label_path.parent.name.lower())
            audio_path = audio_paths.pop((label_path.parent, sentence), None)
            subset = self._get_subset(label_path)
            if sentence.startswith("sa") and not self.include_sa:
                collector.excluded["SA sentences"] += 1
            elif subset == "test" and speaker not in _HELD_OUT_SPLITS:
                collector.excluded["TEST speakers outside the development and core sets"] += 1
            else:
                with collector.record_faults():
                    if audio_path is None:
                        raise InputError(f"{label_path}: no audio file in the same directory")
                    utterance = Utterance(
                        self.name,
                        f"{speaker}_{sentence}",
                        audio_path,
                        speaker,
                        segments=read_phones(label_path),
                        group=SEXES.get(speaker[:1]),
                        split=_HELD_OUT_SPLITS[speaker] if subset == "test" else subset,
                    )
                    collector.add_utterance(utterance)
        collector.excluded["audio without a .PHN file"] = len(audio_paths)

    def _get_subset(self, label_path: Path) -> Literal["train", "test"] | None:
        """Return the subset in a path such as TRAIN/DR1/FCJF0/SA1.PHN, relative to `root`."""
        directories = "/".join(label_path.parts[len(self.root.parts) : -2]).lower()
        if match := re.search(r"(?:^|/)(train|test)(/dr\d)?$", directories):
            return "train" if match[1] == "train" else "test"
        return None


def read_phones(path: Path) -> tuple[Segment, ...]:
    """Return a .PHN file's segments, folded to the 39 classes."""
    segments = []
    for line_number, line in iterate_label_lines(path):
        match = re.fullmatch(r"([0-9]{1,12})\s+([0-9]{1,12})\s+(\S+)", line)
        if not match:
            raise InputError(
                f"{path}, line {line_number}: expected `start end phone`: {line[:40]!r}"
            )
        start, end, phone = int(match[1]), int(match[2]), match[3].lower()
        if phone not in FOLDING:
            raise InputError(f"{path}, line {line_number}: {phone[:40]!r} is not a TIMIT phone")
        if end < start:
            raise InputError(f"{path}, line {line_number}: the phone ends before it starts")
        segments.append(Segment(start / LABEL_RATE, end / LABEL_RATE, FOLDING[phone]))
    if not segments:
        raise InputError(f"{path}: has no phones")
    return tuple(segments)
