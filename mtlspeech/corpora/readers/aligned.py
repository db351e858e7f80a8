"""Readers of forced alignments: Praat TextGrids and Festival `.lab` files, paired with audio."""

import os
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

from praatio import textgrid
from pydantic import PlainValidator

from mtlspeech.corpora.corpus import SILENCE, Seconds, Segment, Utterance
from mtlspeech.corpora.files import (
    check_file_size,
    filter_by_suffix,
    find_confusable_names,
    get_format_rank,
    get_recording_name,
    iterate_label_lines,
    list_visible_files,
    normalize_unicode,
    select_audio_files,
)
from mtlspeech.corpora.readers.base import (
    MAX_LABEL_OVERRUN,
    FrameReader,
    Name,
    ResolvedPath,
    UtteranceCollector,
)
from mtlspeech.errors import InputError

SILENCE_LABELS = {"", "sil", "sp", "pau", "ssil", "h#"}
SPOKEN_NOISE_LABEL = "spn"  # speech that the aligner could not transcribe
ROUNDING_TOLERANCE: Seconds = 0.02
SPEAKER_RULES = ("auto", "folder", "parent_folder", "top_folder", "prefix")
FILE_TYPE_DIRECTORIES = {
    *("lab", "labs", "wav", "wavs", "audio"),
    *("textgrid", "textgrids", "alignments"),
}
_NON_SPEAKER_PATTERN = (
    r"train(ing)?|dev|val(id(ation)?)?|test|angry|happy|neutral|sad|(fe)?male|session.?\d+"
)
_ARPABET_VOWEL_PATTERN = "(AA|AE|AH|AO|AW|AX|AY|EH|ER|EY|IH|IY|OW|OY|UH|UW)"
_ARPABET_PATTERN = rf"{_ARPABET_VOWEL_PATTERN}[012]?|[BDFGKLMNPRSTVWYZ]|[CDHJSTZ]H|NG"
# End time, display color and phone; a comment may follow a semicolon.
_LAB_LINE_PATTERN = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]*)?(?:e[-+]?[0-9]{1,2})?)\s+-?[0-9]+\s+(\S+)(?:\s+;.*)?"
)


def _check_speaker_rule(rule: object) -> object:
    if rule not in SPEAKER_RULES and not (type(rule) is int and rule > 0):
        raise ValueError(f"should be {', '.join(SPEAKER_RULES)}, or a number of characters")
    return rule


class AlignedReader(FrameReader, frozen=True):
    """The base class of formats with one label file per recording."""

    suffix: ClassVar[str]
    """The label files' suffix, in lowercase."""
    split_advice = "If there are more speakers, set {}speaker to the path part that names them."

    alignments: ResolvedPath | None = None
    """The directory of the label files, if they are not below `root`."""
    speaker: Annotated[str | int, PlainValidator(_check_speaker_rule)] = "auto"
    """The part of a label file's path that is the speaker id."""
    corpus_name: Name | None = None
    """The namespace of the speaker ids. Defaults to the name of `root`."""

    @abstractmethod
    def read_segments(self, path: Path) -> tuple[Segment, ...]: ...

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        files = list_visible_files(self.root)
        label_files = list_visible_files(self.alignments) if self.alignments else files
        label_paths = filter_by_suffix(label_files, self.suffix)
        audio_paths = select_audio_files(files)
        corpus_name = self.corpus_name or normalize_unicode(self.root.name)
        speakers = _get_speakers(label_paths, self.speaker, self.alignments or self.root)
        unlabeled = set(audio_paths)
        for label_path, utterance_id, candidates in self._pair_files(label_paths, audio_paths):
            unlabeled.difference_update(candidates)
            with collector.record_faults():
                audio_path = _choose_audio_file(label_path, candidates, self.root)
                speaker, segments = speakers[label_path], self.read_segments(label_path)
                collector.add_utterance(
                    Utterance(corpus_name, utterance_id, audio_path, speaker, segments=segments)
                )
        collector.excluded["audio without a label file"] = len(unlabeled)

    def _pair_files(
        self, label_paths: Sequence[Path], audio_paths: Sequence[Path]
    ) -> Iterator[tuple[Path, str, list[Path]]]:
        """Yield each label file, its utterance id, and the audio files with the same id.

        An id is the recording name, preceded by the directory names that occur in both trees.
        If the trees are mirrored, it includes the innermost directory even if one tree lacks it.
        """

        def index_directories(paths: Sequence[Path], root: Path) -> dict[Path, list[str]]:
            return {p: [name.lower() for name in _list_directory_names(p, root)] for p in paths}

        label_directories = index_directories(label_paths, self.alignments or self.root)
        audio_directories = index_directories(audio_paths, self.root)
        shared = set().union(*label_directories.values()) & set().union(*audio_directories.values())
        is_mirrored = any(shared.intersection(names[-1:]) for names in label_directories.values())

        def build_id(path: Path, names: Sequence[str]) -> str:
            parts = [n for n in names if n in shared or (is_mirrored and n == names[-1])]
            return "/".join([*parts, get_recording_name(path)])

        audio_by_id = defaultdict(list)
        for path, names in audio_directories.items():
            audio_by_id[build_id(path, names).lower()].append(path)
        for path, names in label_directories.items():
            utterance_id = build_id(path, names)
            yield path, utterance_id, audio_by_id[utterance_id.lower()]


class TextGridReader(AlignedReader, frozen=True):
    """TextGrids from Praat or the Montreal Forced Aligner."""

    name = "textgrid"
    suffix = ".textgrid"
    expected_files = "SPEAKER/a.TextGrid and SPEAKER/a.wav; for two trees, set alignments too"

    tier: Name = "phones"
    keep_stress: bool = False
    """Keep ARPAbet's stress digits, so that AH0 and AH1 are two classes."""
    empty_is_silence: bool = True
    """The aligners' convention. False masks the empty intervals of a partly labeled tier."""

    def collect_utterances(self, collector: UtteranceCollector) -> None:
        super().collect_utterances(collector)
        if _is_arpabet(collector.labels - {SILENCE}):
            stress_digits = "" if self.keep_stress else "012"
            collector.rename_labels(lambda label: label.lower().rstrip(stress_digits) or label)

    def read_segments(self, path: Path) -> tuple[Segment, ...]:
        tier = self._read_tier(path)
        intervals = list(tier.entries)
        if not any(interval.label for interval in intervals):
            raise InputError(f"{path}: the tier {tier.name!r} has no labels")
        last = intervals[-1]
        if last.end < tier.maxTimestamp - MAX_LABEL_OVERRUN:  # praatio accepts truncated files
            raise InputError(
                f"{path}: truncated; the tier stops at {last.end:g} of {tier.maxTimestamp:g} s"
            )
        if not last.label and last.end - last.start < ROUNDING_TOLERANCE:
            intervals.pop()
        return tuple(
            Segment(start, end, _normalize_phone(label) if label or self.empty_is_silence else None)
            for start, end, label in intervals
        )

    def _read_tier(self, path: Path) -> textgrid.IntervalTier:
        check_file_size(path)
        try:
            grid = textgrid.openTextgrid(
                str(path),
                includeEmptyIntervals=True,
                reportingMode="silence",
                duplicateNamesMode="rename",
            )
        except UnicodeError as error:
            raise InputError(f"{path}: not UTF-8 or UTF-16 text; save it as UTF-8") from error
        except OSError:
            raise
        except Exception as error:  # praatio raises various types for a parse error
            raise InputError(
                f"{path}: not a complete TextGrid in Praat's long or short text format"
            ) from error
        tiers = [tier for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)]
        for tier in sorted(tiers, key=lambda tier: tier.name != self.tier):  # exact match first
            if normalize_unicode(tier.name).strip().lower() == self.tier.lower():
                return tier
        names = ", ".join(repr(tier.name) for tier in tiers) or "none"
        raise InputError(f"{path}: no interval tier {self.tier!r} (it has {names}); set tier")


class FestivalReader(AlignedReader, frozen=True):
    """Festival's `.lab` files, as in CMU ARCTIC and festvox-ru."""

    name = "festival"
    suffix = ".lab"
    expected_files = "files such as lab/arctic_a0001.lab and wav/arctic_a0001.wav"

    def read_segments(self, path: Path) -> tuple[Segment, ...]:
        """Parse the lines after the header's final `#`. Each gives only its phone's end time."""
        lines = iterate_label_lines(path)
        if not any(line == "#" for _, line in lines):
            raise InputError(f"{path}: not a Festival label file; it has no `#` line")
        segments, start = [], 0.0
        for line_number, line in lines:
            if not (match := _LAB_LINE_PATTERN.fullmatch(line)) or "\ufffd" in line:
                raise InputError(
                    f"{path}, line {line_number}: expected `end 125 phone` in UTF-8: {line[:40]!r}"
                )
            if (end := float(match[1])) < start:
                raise InputError(f"{path}, line {line_number}: the phone ends before it starts")
            segments.append(Segment(start, end, _normalize_phone(match[2])))
            start = end
        if not segments:
            raise InputError(f"{path}: has no phones")
        return tuple(segments)


def _normalize_phone(label: str) -> str | None:
    """Map every silence label to `SILENCE`, and spoken noise to None."""
    if label.lower() == SPOKEN_NOISE_LABEL:
        return None
    return SILENCE if label.lower() in SILENCE_LABELS else normalize_unicode(label)


def _is_arpabet(labels: set[str]) -> bool:
    """Detect ARPAbet. In other alphabets, case is significant and digits are tones or phones."""
    matches = [label for label in labels if re.fullmatch(_ARPABET_PATTERN, label, re.IGNORECASE)]
    if 2 * len(matches) < len(labels):
        return False
    has_stress = any(label[-1].isdigit() for label in matches)
    has_uppercase_vowel = any(re.fullmatch(_ARPABET_VOWEL_PATTERN, label) for label in matches)
    return has_stress or (has_uppercase_vowel and not find_confusable_names(matches))


def _choose_audio_file(label_path: Path, candidates: Sequence[Path], root: Path) -> Path:
    """Prefer the label file's directory, then a `wav` directory, then the better format."""

    def get_rank(path: Path) -> tuple[bool, bool, int]:
        parent = path.parent
        return parent != label_path.parent, parent.name.lower() != "wav", get_format_rank(path)

    if not candidates:
        raise InputError(f"{label_path}: no audio file for it under {root}")
    best, *others = sorted(candidates, key=get_rank)
    if others and get_rank(others[0]) == get_rank(best):
        raise InputError(f"{label_path}: matches both {best} and {others[0]}")
    return best


def _get_speakers(paths: Sequence[Path], rule: str | int, root: Path) -> dict[Path, str]:
    """Return the speaker id of each path under `rule`, the `speaker` setting."""
    if rule == "auto":
        return _infer_speakers(paths) if paths else {}
    return {path: _apply_speaker_rule(path, rule, root) for path in paths}


def _apply_speaker_rule(path: Path, rule: str | int, root: Path) -> str:
    if isinstance(rule, int):
        return get_recording_name(path)[:rule]
    outer, inner = _get_last_two_directories(path)
    top = [*_list_directory_names(path, root), inner][0]
    prefix = _get_name_prefix(path)
    return {"prefix": prefix, "folder": inner, "parent_folder": outer, "top_folder": top}[rule]


def _infer_speakers(paths: Sequence[Path]) -> dict[Path, str]:
    """Implement `speaker=auto`. Ambiguity is an error: a wrong id leaks speakers across splits."""
    common_root = Path(os.path.commonpath([path.parent for path in paths]))
    prefix_directories = {
        (_get_name_prefix(path), path.parent)
        for path in paths
        if _get_name_prefix(path) != get_recording_name(path)
    }
    directory_counts = Counter(prefix for prefix, _ in prefix_directories)
    shared_prefix_count = sum(count > 1 for count in directory_counts.values())
    speakers = {}
    for path in paths:
        name, (outer, inner) = get_recording_name(path), _get_last_two_directories(path)
        depth = len(_list_directory_names(path, common_root))
        if (depth > 1 and _has_prefix(inner, outer)) or _has_prefix(name, f"{outer}-{inner}"):
            speakers[path] = outer  # SPEAKER/SESSION/FILE, as in LibriSpeech
        elif (depth and re.fullmatch(_NON_SPEAKER_PATTERN, inner, re.IGNORECASE)) or (
            not _has_prefix(name, inner) and (depth > 1 or shared_prefix_count > 2)
        ):
            raise InputError(
                f"{path}: speaker=auto is ambiguous; set speaker=folder for {inner}, "
                f"speaker=parent_folder for {outer}, or speaker=prefix for {_get_name_prefix(path)}"
            )
        else:
            speakers[path] = inner
    return speakers


def _list_directory_names(path: Path, root: Path) -> list[str]:
    """Return the directory names between `root` and `path`, except `FILE_TYPE_DIRECTORIES`."""
    names = path.parts[len(root.parts) : -1]
    return [normalize_unicode(name) for name in names if name.lower() not in FILE_TYPE_DIRECTORIES]


def _get_last_two_directories(path: Path) -> list[str]:
    return ["", "", *_list_directory_names(path, Path(path.anchor))][-2:]


def _get_name_prefix(path: Path) -> str:
    return re.split(r"[-_ .]", get_recording_name(path))[0]


def _has_prefix(name: str, prefix: str) -> bool:
    """Return whether `name` starts with `prefix` and then `-` or `_`."""
    return name.replace("_", "-").startswith(prefix.replace("_", "-") + "-")
