"""Hillenbrand, Getty, Clark and Wheeler 1995: twelve vowels between h and d, from 139 speakers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from mtlspeech.corpora.corpus import Span, Utterance
from mtlspeech.corpora.files import (
    get_recording_name,
    iterate_label_lines,
    list_visible_files,
    select_audio_files,
)
from mtlspeech.corpora.readers.base import Reader, UtteranceCollector
from mtlspeech.errors import InputError

VOWELS = ("ae", "ah", "aw", "eh", "ei", "er", "ih", "iy", "oa", "oo", "uh", "uw")
GROUPS = {"m": "men", "w": "women", "b": "children", "g": "children"}
SPEAKER_COUNT = 139
SPANS_FILE_NAME = "timedata.dat"
_NAME_PATTERN = re.compile(rf"([mwbg]\d\d)({'|'.join(VOWELS)})")
_MILLISECONDS_PATTERN = re.compile(r"\d{1,7}(\.\d*)?")


class HillenbrandReader(Reader, frozen=True):
    name = "hillenbrand"
    license = "published by its makers with no licence text; the mirror is MIT, by their permission"
    expected_files = "files such as men/m01ae.wav and kids/b01ae.wav"

    spans: bool = True
    """Read each vowel's start and end from `timedata.dat`, if that file exists."""

    @property
    def level(self) -> Literal["utterance"]:
        return "utterance"

    def get_published_counts(self) -> Mapping[str, int]:
        return {vowel: SPEAKER_COUNT for vowel in VOWELS if self.map_label(vowel)}

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        files = list_visible_files(self.root)
        spans = _read_spans(files) if self.spans else {}
        for path in select_audio_files(files):
            match = _NAME_PATTERN.fullmatch(get_recording_name(path).lower())
            if not match:
                collector.excluded["audio with an unrecognized name"] += 1
            elif collector.select_label(match[2]):
                name, speaker, vowel = match[0], match[1], match[2]
                span, group = spans.get(name), GROUPS[speaker[0]]
                with collector.record_faults():
                    collector.add_utterance(
                        Utterance(self.name, name, path, speaker, vowel, span=span, group=group)
                    )


def _read_spans(files: Sequence[Path]) -> dict[str, Span]:
    """Return each vowel's span by recording name. The file's times are in milliseconds."""
    spans = {}
    for path in (path for path in files if path.name.lower() == SPANS_FILE_NAME):
        for line_number, line in iterate_label_lines(path):
            name, *times = line.lower().split()[:3]
            if _NAME_PATTERN.fullmatch(name):
                seconds = [float(t) / 1000 for t in times if _MILLISECONDS_PATTERN.fullmatch(t)]
                if len(seconds) != 2 or seconds[0] >= seconds[1]:
                    raise InputError(
                        f"{path}, line {line_number}: {name} needs a start and a later end"
                    )
                spans[name] = Span(*seconds)
    return spans
