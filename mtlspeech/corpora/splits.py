"""Speaker-disjoint train, validation and test splits, consistent across tasks."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from mtlspeech.corpora.corpus import SPLITS, UNNAMED_CORPUS, Corpus, Span, Split, Utterance
from mtlspeech.errors import InputError
from mtlspeech.utils.storage import compute_fingerprint, get_file_version

Member = TypeVar("Member")


class Speaker(NamedTuple):
    """A speaker id within a corpus. The field order is the sort order of split assignment."""

    id: str
    corpus: str

    @classmethod
    def from_utterance(cls, utterance: Utterance) -> "Speaker":
        return cls(utterance.speaker, utterance.corpus.casefold())


CanonicalSpeakers = Mapping[Speaker, Speaker]


def find_connected_components(members: Iterable[tuple[Member, Hashable]]) -> list[set[Member]]:
    """Group `(member, key)` pairs transitively by equal keys, in order of first occurrence."""
    try:  # the public module also imports scipy.spatial, which takes 0.25 s
        from scipy._lib._disjoint_set import DisjointSet
    except ImportError:
        from scipy.cluster.hierarchy import DisjointSet

    disjoint_set = DisjointSet()
    first_members: dict[Hashable, Member] = {}
    for member, key in members:
        disjoint_set.add(member)
        disjoint_set.merge(member, first_members.setdefault(key, member))
    components = defaultdict(set)
    for member in disjoint_set:  # in insertion order
        components[disjoint_set[member]].add(member)
    return list(components.values())


def resolve_audio_path(utterance: Utterance) -> str:
    """Return the real path of the utterance's audio file."""
    path = utterance.audio.absolute()
    return _resolve_path_cached(path, path.exists() and get_file_version(path))


@cache  # every job of a sweep resolves the same paths
def _resolve_path_cached(path: Path, file_version: object) -> str:
    return os.path.realpath(path)


def find_canonical_speakers(utterances: Iterable[Utterance]) -> CanonicalSpeakers:
    """Map all speakers who are one person to the first in sorted order.

    They share an audio file, transitively, or an id that `UNNAMED_CORPUS` has.
    """
    links: list[tuple[Speaker, Hashable]] = [
        (Speaker.from_utterance(utterance), resolve_audio_path(utterance))
        for utterance in utterances
    ]
    unnamed_ids = {speaker.id for speaker, _ in links if speaker.corpus == UNNAMED_CORPUS}
    links += [(speaker, (speaker.id,)) for speaker, _ in links if speaker.id in unnamed_ids]
    components = find_connected_components(links)
    return {speaker: min(component) for component in components for speaker in component}


def group_speakers_by_session(
    utterances: Sequence[Utterance], canonical: CanonicalSpeakers
) -> list[set[Speaker]]:
    """Return the canonical speakers of each session, in order of session name.

    A corpus in which any speaker has several sessions is ignored: its sessions are recording
    dates, not groups of speakers.
    """
    sessions = defaultdict(set)
    for utterance in utterances:
        if utterance.session:
            sessions[Speaker.from_utterance(utterance)].add(utterance.session)
    ignored_corpora = {speaker.corpus for speaker, names in sessions.items() if len(names) > 1}
    memberships = sorted(
        ((session, speaker.corpus), canonical[speaker])
        for speaker, (session, *_) in sessions.items()
        if speaker.corpus not in ignored_corpora
    )
    return find_connected_components((speaker, session) for session, speaker in memberships)


FOLD_COUNT = 5
OFFICIAL = "official split"
RANDOM = "random by utterance (test speakers are trained on)"
SplitMethod = Literal["speaker", "leave_one_speaker_out", "random"]


class SplitRequest(NamedTuple):
    corpus: Corpus
    method: SplitMethod
    prefix: str
    """The prefix of this corpus's config keys, such as `emotion.`. Unique among requests."""


@dataclass(frozen=True)
class Partition:
    splits: tuple[Split, ...]
    """The split of each utterance of a task's pooled corpora."""
    protocol: str


class SplitAssignment(NamedTuple):
    split: Split
    protocol: str
    """The rule that chose `split`, such as `by session`."""
    fold_suffix: str = ""
    """Such as `, fold 2 of 5`; empty if `split` does not depend on the fold."""


def split_tasks(tasks: Mapping[str, Sequence[SplitRequest]], fold: int) -> dict[str, Partition]:
    """Return each task's partition. Corpora that share speakers are split jointly."""
    requests = [request for task_requests in tasks.values() for request in task_requests]
    check_fold(fold, [request.method for request in requests])
    canonical = find_canonical_speakers(u for r in requests for u in r.corpus.utterances)
    assignments_by_prefix = {}
    for group in _group_by_shared_speakers(requests, canonical):
        assignments = iter(_assign_utterances(group, canonical, fold))
        for corpus, _, prefix in group:
            assignments_by_prefix[prefix] = list(islice(assignments, len(corpus.utterances)))
    return {task: _build_partition(task, tasks[task], assignments_by_prefix) for task in tasks}


def check_fold(fold: int, methods: Sequence[SplitMethod]) -> None:
    if fold >= FOLD_COUNT and "leave_one_speaker_out" not in methods:
        raise InputError(f"fold={fold}: should be less than {FOLD_COUNT}")


def assign_splits(item_count: int, fold: int, protocol: str) -> list[SplitAssignment]:
    """Assign item i to group `(i + fold) mod 5`. Group 0 is test, and group 1 is validation.

    Three or four items make three or four groups.
    """
    group_count = item_count if len(SPLITS) <= item_count < FOLD_COUNT else FOLD_COUNT
    held_out: dict[int, Split] = {0: "test", 1: "validation"}
    splits = (held_out.get((index + fold) % group_count, "train") for index in range(item_count))
    return [SplitAssignment(split, protocol, _format_fold(fold, group_count)) for split in splits]


def _format_fold(fold: int, group_count: int) -> str:
    return f", fold {fold % group_count} of {group_count}"


def _group_by_shared_speakers(
    requests: Sequence[SplitRequest], canonical: CanonicalSpeakers
) -> list[list[SplitRequest]]:
    speaker_keys = (
        (index, canonical[speaker])
        for index, request in enumerate(requests)
        for speaker in set(map(Speaker.from_utterance, request.corpus.utterances))
    )
    unique_keys = ((index, index) for index in range(len(requests)))  # a corpus may be empty
    return [
        sorted((requests[index] for index in indices), key=lambda request: request.prefix)
        for indices in find_connected_components(chain(unique_keys, speaker_keys))
    ]


def _assign_utterances(
    requests: Sequence[SplitRequest], canonical: CanonicalSpeakers, fold: int
) -> list[SplitAssignment]:
    """Apply the official split first, then assign sessions, then the remaining speakers."""
    utterances = [u for request in requests for u in request.corpus.utterances]
    prefix_by_method = {request.method: request.prefix for request in requests}
    assigned = _assign_official_splits(utterances, canonical, fold)
    if "random" in prefix_by_method and not assigned:
        if others := [prefix for method, prefix in prefix_by_method.items() if method != "random"]:
            raise InputError(
                f"{prefix_by_method['random']}split=random would train on speakers that "
                f"{others[0].rstrip('.')} tests; give both the same split"
            )
        return _assign_randomly(utterances, fold)

    speakers = [canonical[Speaker.from_utterance(utterance)] for utterance in utterances]
    sessions = [
        unassigned
        for session in group_speakers_by_session(utterances, canonical)
        if (unassigned := session - assigned.keys())
    ]
    if "leave_one_speaker_out" in prefix_by_method and not assigned:
        assigned = _assign_leave_one_out(sorted(set(speakers)), sessions, fold)
    else:
        session_assignments = assign_splits(len(sessions), fold, "by session")
        for session, assignment in zip(sessions, session_assignments, strict=True):
            assigned |= dict.fromkeys(session, assignment)
        remaining = sorted(set(speakers) - assigned.keys())
        assigned |= zip(remaining, assign_splits(len(remaining), fold, "by speaker"), strict=True)
    return [assigned[speaker] for speaker in speakers]


def _assign_official_splits(
    utterances: Sequence[Utterance], canonical: CanonicalSpeakers, fold: int
) -> dict[Speaker, SplitAssignment]:
    """Use `Utterance.split`. If it has only train and test, a fifth of train is validation."""
    splits: dict[Speaker, Split] = {}
    for utterance in utterances:
        if utterance.split:
            split = splits.setdefault(canonical[Speaker.from_utterance(utterance)], utterance.split)
            if split != utterance.split:
                raise InputError(
                    f"{utterance.audio}: speaker {utterance.speaker}, or one who shares a "
                    f"recording with them, is in both the {split} and the {utterance.split} split"
                )
    assigned = {speaker: SplitAssignment(split, OFFICIAL) for speaker, split in splits.items()}
    train_speakers = sorted(speaker for speaker, split in splits.items() if split == "train")
    if set(splits.values()) == {"train", "test"} and len(train_speakers) > 1:
        group_count = min(FOLD_COUNT, len(train_speakers))
        protocol = "validation speakers taken from training"
        assigned |= dict.fromkeys(
            train_speakers[(1 - fold) % group_count :: group_count],
            SplitAssignment("validation", protocol, _format_fold(fold, group_count)),
        )
    return assigned


def _assign_leave_one_out(
    speakers: Sequence[Speaker], sessions: Sequence[set[Speaker]], fold: int
) -> dict[Speaker, SplitAssignment]:
    """Test `speakers[fold]`. Validate on the rest of that session, or else on the next speaker."""
    if fold >= len(speakers):
        raise InputError(f"fold={fold}: should be less than {len(speakers)}, the speaker count")
    test_speaker, next_speaker = speakers[fold], speakers[(fold + 1) % len(speakers)]
    test_session = next((session for session in sessions if test_speaker in session), set())
    splits: dict[Speaker, Split] = dict.fromkeys(speakers, "train")
    splits |= dict.fromkeys(test_session - {test_speaker} or {next_speaker}, "validation")
    splits[test_speaker] = "test"
    fold_suffix = _format_fold(fold, len(speakers))
    return {
        speaker: SplitAssignment(split, "leave one speaker out", fold_suffix)
        for speaker, split in splits.items()
    }


def _assign_randomly(utterances: Sequence[Utterance], fold: int) -> list[SplitAssignment]:
    """Shuffle by a hash of the id, so that the splits are independent of seed and machine."""
    groups = _group_overlapping_utterances(utterances)
    groups.sort(key=lambda indices: compute_fingerprint(utterances[indices[0]].id))
    assignments = assign_splits(len(groups), fold, RANDOM)
    assigned = {
        index: assignment
        for indices, assignment in zip(groups, assignments, strict=True)
        for index in indices
    }
    return [assigned[index] for index in range(len(utterances))]


def _group_overlapping_utterances(utterances: Sequence[Utterance]) -> list[list[int]]:
    """Return the indices of utterances whose spans overlap in one file, transitively."""
    clips = [(resolve_audio_path(u), u.span or Span(0, math.inf)) for u in utterances]
    groups: list[list[int]] = []
    group_path, group_end = "", 0.0
    for index in sorted(range(len(clips)), key=clips.__getitem__):
        path, (start, end) = clips[index]
        if path != group_path or start >= group_end:
            groups.append([])
            group_path, group_end = path, end
        groups[-1].append(index)
        group_end = max(group_end, end)
    return groups


def _build_partition(
    task: str,
    requests: Sequence[SplitRequest],
    assignments_by_prefix: Mapping[str, Sequence[SplitAssignment]],
) -> Partition:
    """Reject empty splits. A corpus with an official split may lack one that another supplies."""
    pooled = [item for request in requests for item in assignments_by_prefix[request.prefix]]
    for request in requests:
        assignments = assignments_by_prefix[request.prefix]
        protocols = sorted({assignment.protocol for assignment in assignments})
        nonempty = {item.split for item in (pooled if OFFICIAL in protocols else assignments)}
        if empty := [split for split in SPLITS if split not in nonempty]:
            sentences = (
                f"{request.corpus.location}: the {empty[0]} split of {task} is empty",
                f"({'; '.join(protocols)}).",
                _format_remedy(request, protocols),
                request.corpus.split_advice.format(request.prefix),
            )
            raise InputError(" ".join(filter(None, sentences)))
    descriptions = {assignment.protocol + assignment.fold_suffix for assignment in pooled}
    return Partition(tuple(item.split for item in pooled), "; ".join(sorted(descriptions)))


def _format_remedy(request: SplitRequest, protocols: Sequence[str]) -> str:
    if OFFICIAL in protocols:
        return ""
    if RANDOM in protocols:
        return "At least 3 utterances are required."
    corpus, _, prefix = request
    speaker_count = len({Speaker.from_utterance(utterance) for utterance in corpus.utterances})
    if speaker_count < len(SPLITS):
        return (
            f"At least 3 speakers are required, and the corpus has {speaker_count}; "
            f"to split by utterance, add {prefix}split=random."
        )
    return (
        f"Its {speaker_count} speakers are in too few sessions or recordings, or another task's "
        f"split constrains them; try {prefix}split=leave_one_speaker_out or {prefix}split=random."
    )
