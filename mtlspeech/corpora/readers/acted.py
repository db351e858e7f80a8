"""Readers of the acted emotion corpora CREMA-D, EmoDB and RAVDESS."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from mtlspeech.corpora.corpus import SEXES, Utterance
from mtlspeech.corpora.files import (
    get_format_rank,
    get_recording_name,
    iterate_label_lines,
    list_visible_files,
    select_audio_files,
)
from mtlspeech.corpora.readers.base import EmotionReader, UtteranceCollector


class FileNameReader(EmotionReader, frozen=True):
    """The base class of corpora whose file names encode the speaker and the emotion."""

    name_pattern: ClassVar[str]
    """A regular expression for a recording name, with the groups `speaker` and `code`."""
    label_by_code: ClassVar[Mapping[str, str]]
    sex_by_speaker: ClassVar[Mapping[str, str]] = {}
    mismatch_reason: ClassVar[str] = "audio with an unrecognized name"

    def normalize_case(self, name: str) -> str:
        """Return a recording name in the letter case of the original release."""
        return name.upper()

    def find_sexes(self, files: Sequence[Path]) -> Mapping[str, str]:
        return self.sex_by_speaker

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        files = list_visible_files(self.root)
        sexes = self.find_sexes(files)
        best_ranks: dict[str, int] = {}
        for path in select_audio_files(files):
            name, rank = self.normalize_case(get_recording_name(path)), get_format_rank(path)
            match = re.fullmatch(self.name_pattern, name)
            if not match or match["code"] not in self.label_by_code:
                collector.excluded[self.mismatch_reason] += 1
            elif rank > best_ranks.setdefault(name, rank):
                collector.excluded["copies in another format"] += 1
            elif collector.select_label(label := self.label_by_code[match["code"]]):
                speaker = match["speaker"]
                with collector.record_faults():
                    collector.add_utterance(
                        Utterance(self.name, name, path, speaker, label, group=sexes.get(speaker))
                    )


class CremaDReader(FileNameReader, frozen=True):
    """Cao et al. 2014: 91 actors. The label is the intended emotion, not the perceived one."""

    name = "cremad"
    license = "ODbL 1.0 and DbCL 1.0"
    expected_files = "files such as AudioWAV/1001_DFA_ANG_XX.wav"
    # Older copies have one clip whose level is X, not XX.
    name_pattern = r"(?P<speaker>\d{4})_[A-Z]{3}_(?P<code>[A-Z]{3})_[A-Z]{1,2}"
    label_by_code = {
        **{"ANG": "angry", "DIS": "disgusted", "FEA": "fearful"},
        **{"HAP": "happy", "NEU": "neutral", "SAD": "sad"},
    }
    label_counts = dict.fromkeys(label_by_code.values(), 1271) | {"neutral": 1087}

    def find_sexes(self, files: Sequence[Path]) -> Mapping[str, str]:
        tables = (path for path in files if path.name.lower() == "videodemographics.csv")
        lines = (line.lower() for table in tables for _, line in iterate_label_lines(table))
        rows = csv.reader(lines)
        return {row[0]: sex for row in rows for sex in SEXES.values() if sex in row}


class EmoDbReader(FileNameReader, frozen=True):
    """Burkhardt et al. 2005: ten German actors. The codes are German: F is Freude, A is Angst."""

    name = "emodb"
    license = "CC0 1.0"
    expected_files = "files such as wav/03a01Wa.wav"
    name_pattern = r"(?P<speaker>\d\d)[ab]\d\d(?P<code>[A-Z])[a-z]"
    label_by_code = {
        **{"W": "angry", "L": "bored", "E": "disgusted", "A": "fearful"},
        **{"F": "happy", "N": "neutral", "T": "sad"},
    }
    label_counts = dict(zip(label_by_code.values(), (127, 81, 46, 69, 71, 79, 62), strict=True))
    sex_by_speaker = {
        **dict.fromkeys(("03", "10", "11", "12", "15"), "male"),
        **dict.fromkeys(("08", "09", "13", "14", "16"), "female"),
    }

    def normalize_case(self, name: str) -> str:
        return name[:5].lower() + name[5:].capitalize()


class RavdessReader(FileNameReader, frozen=True):
    """Livingstone and Russo 2018: 24 actors. Only the speech is read, not the song."""

    name = "ravdess"
    license = "CC BY-NC-SA 4.0"
    expected_files = "files such as Actor_01/03-01-05-01-01-01-01.wav"
    mismatch_reason = "song, or audio with an unrecognized name"
    name_pattern = r"03-01-(?P<code>\d\d)-\d\d-\d\d-\d\d-(?P<speaker>\d\d)"
    label_by_code = {
        **{"01": "neutral", "02": "calm", "03": "happy", "04": "sad"},
        **{"05": "angry", "06": "fearful", "07": "disgusted", "08": "surprised"},
    }
    label_counts = dict.fromkeys(label_by_code.values(), 192) | {"neutral": 96}
    sex_by_speaker = {f"{actor:02}": "male" if actor % 2 else "female" for actor in range(1, 25)}
