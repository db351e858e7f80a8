"""`Reader`, the base class of corpus formats, and the validation that all formats share."""

import filecmp
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from mtlspeech.corpora.audio import check_duration, read_duration
from mtlspeech.corpora.corpus import (
    FAULTY,
    Corpus,
    Level,
    Seconds,
    Span,
    Utterance,
    UtteranceCount,
    list_classes,
    raise_for_faults,
)
from mtlspeech.corpora.files import normalize_unicode, resolve_path
from mtlspeech.errors import InputError, format_error

MAX_LABEL_OVERRUN: Seconds = 0.25
SYNTHETIC_MARK = "MTLSPEECH_SYNTHETIC.txt"
SYNTHETIC_LICENSE = "none; synthetic speech"
UNKNOWN_LICENSE = "unknown"


def _normalize_name(value: object) -> object:
    return normalize_unicode(value) if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1), BeforeValidator(_normalize_name)]
# `str`, because Hydra parses a directory named 2024 as an integer.
ResolvedPath = Annotated[Path, BeforeValidator(lambda value: resolve_path(str(value)))]


class UtteranceCollector:
    """Validates the utterances that a reader adds, and counts the recordings it excludes."""

    def __init__(self, map_label: Callable[[str], str | None]) -> None:
        self.utterances: dict[tuple[str, str], Utterance] = {}
        """By corpus and id, with labels that `map_label` has not yet mapped."""
        self.excluded: Counter[str] = Counter()
        """The number of excluded recordings, by reason."""
        self.faults: dict[str, None] = {}
        """Error messages, as an ordered set."""
        self._map_label = map_label
        self._excluded_labels: set[str] = set()

    @property
    def labels(self) -> set[str]:
        """Every label in the files, including those of excluded recordings."""
        return self._excluded_labels.union(*(u.labels for u in self.utterances.values()))

    def rename_labels(self, rename: Callable[[str], str]) -> None:
        self.utterances = {key: u.rename_labels(rename) for key, u in self.utterances.items()}

    def select_label(self, label: str) -> bool:
        """Return whether `label` maps to a class. If not, count its recording as excluded."""
        if self._map_label(label) is None:
            self.excluded[f"labelled {label}"] += 1
            self._excluded_labels.add(label)
            return False
        return True

    def add_utterance(self, utterance: Utterance) -> None:
        """Validate and add an utterance. A repeated id must be an identical copy."""
        utterance = _measure_duration(utterance)
        existing = self.utterances.setdefault((utterance.corpus, utterance.id), utterance)
        if existing is utterance:
            return
        has_equal_fields = replace(utterance, audio=existing.audio) == existing
        if not (has_equal_fields and filecmp.cmp(existing.audio, utterance.audio, shallow=False)):
            raise InputError(
                f"{utterance.audio}: duplicate id {utterance.id}; it differs from {existing.audio}"
            )
        self.excluded["copies of another file"] += 1

    @contextmanager
    def record_faults(self, message_prefix: str = "") -> Iterator[None]:
        """Record an input error instead of raising it, so that one run reports them all."""
        try:
            yield
        except (InputError, OSError) as error:
            self.faults[message_prefix + format_error(error)] = None
            self.excluded[FAULTY] += 1

    def drop_speakers_in_two_splits(self, location: str) -> None:
        splits_by_speaker = defaultdict(set)
        for utterance in self.utterances.values():
            if utterance.split:
                splits_by_speaker[utterance.corpus, utterance.speaker].add(utterance.split)
        for key, utterance in list(self.utterances.items()):
            if len(splits := splits_by_speaker[utterance.corpus, utterance.speaker]) > 1:
                del self.utterances[key]
                with self.record_faults(f"{location}: "):
                    split_names = " and ".join(sorted(splits))
                    raise InputError(f"speaker {utterance.speaker} is in the {split_names} splits")


def _measure_duration(utterance: Utterance) -> Utterance:
    """Return the utterance with `duration` set, and `span` clipped to the end of its file."""
    path, span = utterance.audio, utterance.span
    duration = read_duration(path)
    if span:
        if span.start >= duration or span.end > duration + MAX_LABEL_OVERRUN:
            raise InputError(
                f"{path}: lasts {duration:.2f} s, "
                f"but the span is from {span.start:g} to {span.end:g} s"
            )
        span = Span(span.start, min(span.end, duration))
        duration = span.end - span.start
    check_duration(path, duration)
    labels_end = max((segment.end for segment in utterance.segments), default=0)
    if labels_end > duration + MAX_LABEL_OVERRUN:
        raise InputError(
            f"{path}: lasts {duration:.2f} s, but its labels end at {labels_end:.2f} s"
        )
    return replace(utterance, span=span, duration=duration)


class Reader(BaseModel, ABC, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """One corpus format. Its fields are the corpus's settings.

    A subclass sets `name` and `expected_files`, and implements `level` and `collect_utterances`.
    """

    name: ClassVar[str]
    license: ClassVar[str] = UNKNOWN_LICENSE
    expected_files: ClassVar[str]
    """The layout, for the error message when `root` contains no utterance."""
    split_advice: ClassVar[str] = ""
    """Appended to the error message for an empty split. `{}` is replaced by the key prefix."""
    is_selectable: ClassVar[bool] = True
    """Whether `corpus=NAME` can select the reader."""

    root: ResolvedPath
    labels: dict[Name, Name | None] | None = None
    """New names for labels. A label that maps to None is excluded."""
    classes: tuple[Name, ...] | None = None
    """The classes to keep, after renaming. None or `all` keeps every class."""

    @field_validator("classes", mode="before")
    @classmethod
    def _parse_classes(cls, classes: Any) -> Any:
        if not isinstance(classes, str):
            return classes
        return None if classes == "all" else [classes]

    @field_validator("labels", mode="before")
    @classmethod
    def _parse_labels(cls, labels: Any) -> Any:
        """Parse a mapping that arrives as a string, because Hydra cannot parse non-ASCII keys."""
        if not isinstance(labels, str):
            return labels
        items = labels.strip("{}").split(",")
        pairs = [[name.strip(" '\"") for name in item.split(":")] for item in items]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("should be a mapping such as {old:new,excluded:null}")
        return {old: None if new == "null" else new for old, new in pairs}

    @property
    def has_explicit_classes(self) -> bool:
        return bool(self.classes != type(self).model_fields["classes"].default)

    @property
    def location(self) -> str:
        """The name of the data in messages."""
        return str(self.root)

    @property
    @abstractmethod
    def level(self) -> Level: ...

    @abstractmethod
    def collect_utterances(self, collector: UtteranceCollector) -> None:
        """Add the corpus's utterances to `collector`, with the labels that its files contain."""

    def get_published_counts(self) -> Mapping[str, int]:
        """Return the utterance counts of a complete copy: by label, or by split for frames."""
        return {}

    def get_license(self, corpus_name: str) -> str:
        return self.license

    def map_label(self, label: str) -> str | None:
        """Return the class of `label` under the `labels` and `classes` settings, or None."""
        name = self.labels.get(label, label) if self.labels else label
        if label in (self.labels or ()) and not self.has_explicit_classes:
            return name  # the default `classes` do not filter renamed labels
        return name if self.classes is None or name in self.classes else None

    def read(self, skip_faulty: bool = False) -> Corpus:
        """Return the validated corpus, sorted by corpus name and utterance id."""
        collector = UtteranceCollector(self.map_label)
        self.collect_utterances(collector)
        collector.drop_speakers_in_two_splits(self.location)
        if collector.utterances and not skip_faulty:
            raise_for_faults(collector.faults)
        unmapped = [utterance for _, utterance in sorted(collector.utterances.items())]
        utterances = tuple(utterance.rename_labels(self.map_label) for utterance in unmapped)
        self._check_utterances(utterances, collector)
        synthetic_names = _find_synthetic_names(utterances)
        return Corpus(
            name=self.name,
            level=self.level,
            utterances=utterances,
            location=self.location,
            licences={
                name: SYNTHETIC_LICENSE if name in synthetic_names else self.get_license(name)
                for name in sorted({utterance.corpus for utterance in utterances})
            },
            synthetic_names=synthetic_names,
            counts=self._count_utterances(unmapped),
            split_advice=self.split_advice,
            left_out=+collector.excluded,
            faults=tuple(collector.faults),
        )

    def _count_utterances(self, utterances: Sequence[Utterance]) -> dict[str, UtteranceCount]:
        published = self.get_published_counts()
        actual = Counter(utterance.label or utterance.split for utterance in utterances)
        if published and None in actual:  # a sample without split directories
            return {"all": UtteranceCount(len(utterances), sum(published.values()))}
        return {key: UtteranceCount(actual[key], count) for key, count in published.items()}

    def _check_utterances(
        self, utterances: Sequence[Utterance], collector: UtteranceCollector
    ) -> None:
        reasons = ", ".join(f"{n} {reason}" for reason, n in collector.excluded.most_common(12))
        note = f" (excluded: {reasons})" if reasons else ""
        if not utterances and collector.faults:
            raise InputError("\n".join(collector.faults))
        if not utterances:
            raise InputError(
                f"{self.location}: no {self.name} utterances{note}; expected {self.expected_files}"
            )
        if self.labels and not self.labels.keys() & collector.labels:
            label_names = " ".join(sorted(collector.labels))
            raise InputError(
                f"{self.location}: `labels` renames nothing; the labels are {label_names:.300}"
            )
        if not (classes := list_classes(utterances)):
            raise InputError(f"{self.location}: every segment is unlabelled or excluded")
        if self.has_explicit_classes and (missing := set(self.classes or ()) - set(classes)):
            raise InputError(f"{self.location}: no utterance has the class {min(missing)!r}{note}")


class FrameReader(Reader, frozen=True):
    """The base class of formats with timed segments."""

    @property
    def level(self) -> Literal["frame"]:
        return "frame"


class EmotionReader(Reader, frozen=True):
    """The base class of emotion corpora, which default to the four standard classes."""

    label_counts: ClassVar[Mapping[str, int]]
    """The published number of utterances with each label."""

    classes: tuple[Name, ...] | None = ("angry", "happy", "neutral", "sad")

    @property
    def level(self) -> Literal["utterance"]:
        return "utterance"

    def get_published_counts(self) -> Mapping[str, int]:
        return {label: n for label, n in self.label_counts.items() if self.map_label(label)}


def _find_synthetic_names(utterances: Iterable[Utterance]) -> frozenset[str]:
    """Return the names of the corpora that have audio below a `SYNTHETIC_MARK` file."""

    @cache
    def is_marked(directory: Path) -> bool:
        is_parent_marked = directory != directory.parent and is_marked(directory.parent)
        return is_parent_marked or (directory / SYNTHETIC_MARK).exists()

    return frozenset(u.corpus for u in utterances if is_marked(u.audio.parent))
