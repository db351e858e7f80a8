"""`Utterance` and `Corpus`: the records that every reader produces."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from mtlspeech.corpora.files import find_confusable_names
from mtlspeech.errors import InputError
from mtlspeech.utils.storage import compute_fingerprint, hash_files

Seconds = float
Level = Literal["frame", "utterance"]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

UNNAMED_CORPUS = "rows"
"""Of in-memory data without a `corpus` column. Its speakers match equal ids in any corpus."""
SILENCE = "sil"
SEXES = {"f": "female", "m": "male"}
FAULTY = "faulty"
MAX_CLASSES = 2000
NO_ANNOTATIONS: Mapping[str, str] = {}  # shared to save memory; a mapping proxy cannot be pickled


class Span(NamedTuple):
    start: Seconds
    end: Seconds


Clip = tuple[Path, Span | None]


class Segment(NamedTuple):
    """The interval [start, end). `label=None` excludes it from training and scoring."""

    start: Seconds
    end: Seconds
    label: str | None


@dataclass(frozen=True, slots=True)
class Utterance:
    """A recording of one speaker, with either one label or timed segments."""

    corpus: str
    """The namespace of `id` and `speaker`."""
    id: str
    audio: Path
    speaker: str
    label: str | None = None
    segments: tuple[Segment, ...] = ()
    """Times are relative to the start of `span`."""
    span: Span | None = None
    """The interval of the file to use; None for the entire file."""
    group: str | None = None
    """The speaker's category, such as `female`."""
    session: str | None = None
    """The speakers of one session are assigned to the same split."""
    split: Split | None = None
    """The official split, if the corpus defines one."""
    duration: Seconds = 0
    """Set when the reader validates the audio."""
    annotations: Mapping[str, str] = field(default_factory=lambda: NO_ANNOTATIONS, hash=False)
    """The cells of a manifest's other columns, by lowercase column name."""

    @property
    def clip(self) -> Clip:
        return self.audio, self.span

    @property
    def labels(self) -> set[str]:
        labels = {self.label, *(segment.label for segment in self.segments)}
        return {label for label in labels if label is not None}

    def rename_labels(self, rename: Callable[[str], str | None]) -> "Utterance":
        names: dict[str | None, str | None] = {label: rename(label) for label in self.labels}
        if all(old == new for old, new in names.items()):
            return self
        segments = (Segment(start, end, names.get(label)) for start, end, label in self.segments)
        return replace(self, label=names.get(self.label), segments=tuple(segments))


class UtteranceCount(NamedTuple):
    actual: int
    published: int


@dataclass(frozen=True)
class Corpus:
    name: str
    """The reader's name."""
    level: Level
    utterances: tuple[Utterance, ...]
    location: str
    """The name of the data in messages, normally its root."""
    licences: Mapping[str, str] = field(default_factory=dict)
    """By `Utterance.corpus`."""
    synthetic_names: frozenset[str] = frozenset()
    """The values of `Utterance.corpus` whose audio is demo speech."""
    counts: Mapping[str, UtteranceCount] = field(default_factory=dict)
    """For each class or split that has a published size."""
    left_out: Counter[str] = field(default_factory=Counter)
    """The number of excluded recordings, by reason."""
    faults: tuple[str, ...] = ()
    """The error message of each recording that is excluded as `FAULTY`."""
    split_advice: str = ""
    """See `Reader.split_advice`."""

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return list_classes(self.utterances)

    @property
    def synthetic(self) -> bool:
        return bool(self.synthetic_names)

    @property
    def partial(self) -> bool:
        return any(count.actual < count.published for count in self.counts.values())

    @property
    def caveats(self) -> str:
        """The prefix of the protocol's description in results."""
        caveats = {"synthetic speech; ": self.synthetic, "partial copy; ": self.partial}
        return "".join(text for text, applies in caveats.items() if applies)

    def compute_digest(self, annotation_columns: Sequence[str] = ()) -> str:
        """Hash the audio, labels, speakers and `annotation_columns`, but no path.

        Run directories store the value, so its inputs and their order must not change.
        """
        get_fields = attrgetter("speaker", "label", "segments", "span", "group", "session", "split")
        file_hashes = hash_files([utterance.audio for utterance in self.utterances])
        records = [
            (
                file_hashes[utterance.audio],
                *get_fields(utterance),
                *(utterance.annotations.get(column.lower()) for column in annotation_columns),
            )
            for utterance in self.utterances
        ]
        return compute_fingerprint(records)

    def qualify_name(self, utterance: Utterance, name: str) -> str:
        """Prefix an id or speaker with `utterance.corpus` if there are several corpus names."""
        return f"{utterance.corpus}:{name}" if len(self.licences) > 1 else name

    def drop_faulty_clips(self, faults: Mapping[Clip, str]) -> "Corpus":
        """Return a copy without the clips in `faults`, which maps each to its error message."""
        dropped = [utterance.clip for utterance in self.utterances if utterance.clip in faults]
        return replace(
            self,
            utterances=tuple(u for u in self.utterances if u.clip not in faults),
            left_out=self.left_out + Counter({FAULTY: len(dropped)}),
            faults=self.faults + tuple(faults[clip] for clip in dict.fromkeys(dropped)),
        )


def list_classes(utterances: Iterable[Utterance]) -> tuple[str, ...]:
    return tuple(sorted({label for utterance in utterances for label in utterance.labels}))


def check_classes(corpus: Corpus) -> None:
    """Raise `InputError` for more than `MAX_CLASSES` classes, or two spellings of one label."""
    if len(corpus.classes) > MAX_CLASSES:
        raise InputError(
            f"{corpus.location}: {len(corpus.classes):,} different labels; "
            f"the limit is {MAX_CLASSES:,}"
        )
    # Frame labels are exempt: phone alphabets such as X-SAMPA distinguish `s` from `S`.
    if corpus.level == "utterance" and (confusable := find_confusable_names(corpus.classes)):
        first, second = confusable
        raise InputError(
            f"{corpus.location}: the labels {first!r} and {second!r} differ only in case, width "
            f"or a final period; merge them with labels={{{first}:{second}}}, or rename one"
        )


def raise_for_faults(faults: Collection[str]) -> None:
    if faults:
        remedy = f"fix these {len(faults)}" if len(faults) > 1 else "fix this"
        raise InputError("\n".join(faults), hint=f"{remedy}, or add skip_faulty=true to continue")


def pool_corpora(corpora: Sequence[Corpus]) -> Corpus:
    """Concatenate the corpora of one task, keeping the order of their utterances."""
    if len(corpora) == 1:
        return corpora[0]
    _check_poolable(corpora)
    return Corpus(
        name="+".join(corpus.name for corpus in corpora),
        level=corpora[0].level,
        utterances=tuple(u for corpus in corpora for u in corpus.utterances),
        location=" and ".join(corpus.location for corpus in corpora),
        licences={name: text for corpus in corpora for name, text in corpus.licences.items()},
        synthetic_names=frozenset().union(*(corpus.synthetic_names for corpus in corpora)),
        counts={f"{c.location} {key}": count for c in corpora for key, count in c.counts.items()},
        left_out=sum((corpus.left_out for corpus in corpora), Counter()),
        faults=tuple(fault for corpus in corpora for fault in corpus.faults),
    )


def _check_poolable(corpora: Sequence[Corpus]) -> None:
    corpus_by_id: dict[tuple[str, str], Corpus] = {}
    for corpus in corpora:
        if corpus.level != corpora[0].level:
            raise InputError(
                f"{corpus.location}: has {corpus.level} labels, so it cannot be pooled with "
                f"{corpora[0].location}, which has {corpora[0].level} labels"
            )
        for utterance in corpus.utterances:
            first_corpus = corpus_by_id.setdefault((utterance.corpus, utterance.id), corpus)
            if first_corpus is not corpus:
                raise InputError(
                    f"{corpus.location}: {utterance.id} of {utterance.corpus} is also in "
                    f"{first_corpus.location}; if they differ, give them two corpus names"
                )
