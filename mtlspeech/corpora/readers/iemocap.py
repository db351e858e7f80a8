"""IEMOCAP (Busso et al. 2008): acted dialogues in five sessions, a woman and a man in each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mtlspeech.corpora.corpus import SEXES, Utterance
from mtlspeech.corpora.files import (
    filter_by_suffix,
    get_recording_name,
    iterate_label_lines,
    list_visible_files,
    select_audio_files,
)
from mtlspeech.corpora.readers.base import EmotionReader, UtteranceCollector
from mtlspeech.errors import InputError

NO_AGREEMENT = "no agreement"
CODES = {
    "ang": "angry",
    "dis": "disgusted",
    "exc": "excited",
    "fea": "fearful",
    "fru": "frustrated",
    "hap": "happy",
    "neu": "neutral",
    "oth": "other",
    "sad": "sad",
    "sur": "surprised",
    "xxx": NO_AGREEMENT,
}
IMPROVISED_COUNTS = {"angry": 289, "happy": 284, "excited": 663, "neutral": 1099, "sad": 608}
# The speaker's sex is in the last field; F or M in the first field identifies the dialogue.
_TURN_ID_PATTERN = r"(?P<id>(?P<session>Ses\d\d)[FM]_\w+_(?P<sex>[FM])\d{3,})"
_SUMMARY_PATTERN = re.compile(rf"\[[^\]]*\]\s+{_TURN_ID_PATTERN}\s+(?P<code>\w+)\s+\[.*\]")


class Turn(NamedTuple):
    id: str
    session: str
    sex_code: str
    emotion: str


class IemocapReader(EmotionReader, frozen=True):
    name = "iemocap"
    license = "USC SAIL release agreement"
    expected_files = "directories such as Session1/dialog/EmoEvaluation and Session1/sentences/wav"
    label_counts = {
        **{"angry": 1103, "happy": 595, "excited": 1041, "neutral": 1708, "sad": 1084},
        **{"frustrated": 1849, "surprised": 107, "fearful": 40, "other": 3, "disgusted": 2},
    }

    merge_excited: bool = True
    """Relabel `excited` as `happy`, as is standard, unless `classes` or `labels` names it."""
    improvised_only: bool = False
    """Exclude the scripted dialogues, whose text occurs in every session and thus every split."""

    def map_label(self, label: str) -> str | None:
        if label == NO_AGREEMENT:
            return None
        is_explicit = label in (self.classes or ()) or label in (self.labels or ())
        is_merged = label == "excited" and self.merge_excited and not is_explicit
        return super().map_label("happy" if is_merged else label)

    def get_published_counts(self) -> Mapping[str, int]:
        counts = super().get_published_counts()
        if not self.improvised_only:
            return counts
        return {label: count for label, count in IMPROVISED_COUNTS.items() if label in counts}

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        files = list_visible_files(self.root)
        audio_by_id: dict[str, Path] = {}
        for path in select_audio_files(files):
            if re.fullmatch(_TURN_ID_PATTERN, name := get_recording_name(path), re.IGNORECASE):
                audio_by_id.setdefault(name.lower(), path)
        unlabeled = set(audio_by_id)
        for label_path in filter_by_suffix(files, ".txt"):
            # Subdirectories of EmoEvaluation hold per-rater files with the same names.
            if label_path.parent.name.lower() == "emoevaluation":
                with collector.record_faults():
                    for turn in read_turns(label_path):
                        key = turn.id.lower()
                        unlabeled.discard(key)
                        self._add_turn(turn, audio_by_id.get(key), label_path, collector)
        collector.excluded["audio without a label"] = len(unlabeled)

    def _add_turn(
        self, turn: Turn, audio_path: Path | None, label_path: Path, collector: UtteranceCollector
    ) -> None:
        if self.improvised_only and "_impro" not in turn.id:
            collector.excluded["scripted turns"] += 1
        elif collector.select_label(turn.emotion):
            with collector.record_faults():
                if audio_path is None:
                    raise InputError(
                        f"{label_path}: no audio file {turn.id}.wav under sentences/wav"
                    )
                utterance = Utterance(
                    self.name,
                    turn.id,
                    audio_path,
                    speaker=turn.session + turn.sex_code,
                    label=turn.emotion,
                    group=SEXES[turn.sex_code.lower()],
                    session=turn.session,
                )
                collector.add_utterance(utterance)


def read_turns(path: Path) -> list[Turn]:
    """Return the turns in one dialogue's EmoEvaluation file."""
    turns = []
    for line_number, line in iterate_label_lines(path):
        if not line.startswith("["):
            continue
        match = _SUMMARY_PATTERN.match(line)
        if not match:
            raise InputError(
                f"{path}, line {line_number}: expected `[start - end] turn emotion [v, a, d]`: "
                f"{line[:60]!r}"
            )
        if match["code"] not in CODES:
            raise InputError(f"{path}, line {line_number}: unknown emotion {match['code'][:40]!r}")
        turns.append(Turn(match["id"], match["session"], match["sex"], CODES[match["code"]]))
    if not turns:
        raise InputError(f"{path}: has no labelled turns")
    return turns
