"""The dataset of a vowel job: a speaker-disjoint split by speaker group, and its tokens.

The wording of protocols and of `left_out` reasons is stored in `results.json`.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from mtlspeech.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    Utterance,
    check_classes,
    list_classes,
    raise_for_faults,
)
from mtlspeech.corpora.demo import write_demo
from mtlspeech.corpora.files import find_confusable_names, normalize_unicode
from mtlspeech.corpora.splits import (
    OFFICIAL,
    CanonicalSpeakers,
    Speaker,
    assign_splits,
    check_fold,
    find_canonical_speakers,
)
from mtlspeech.errors import InputError
from mtlspeech.vowels.config import VowelConfig
from mtlspeech.vowels.features import Tokens, concatenate_tokens, load_token_batches
from mtlspeech.vowels.model import LabeledTokens

ALL_GROUPS = "all"
NO_GROUP = "(none)"
MIN_SPEAKERS_PER_CLASS = 2  # training scores each token with its speaker held out

logger = logging.getLogger("mtlspeech")


@dataclass(frozen=True)
class GroupSplit:
    train: tuple[Utterance, ...]
    test: tuple[Utterance, ...]
    protocol: str
    canonical_speakers: CanonicalSpeakers
    unused_counts: Counter[str]
    """The number of tokens in neither split, by reason."""

    @property
    def utterances_by_split(self) -> dict[Split, tuple[Utterance, ...]]:
        return {"train": self.train, "test": self.test}

    def get_speaker(self, utterance: Utterance) -> Speaker:
        return self.canonical_speakers[Speaker.from_utterance(utterance)]

    def drop_clips(self, clips: Container[Clip]) -> "GroupSplit":
        return replace(
            self,
            train=tuple(utterance for utterance in self.train if utterance.clip not in clips),
            test=tuple(utterance for utterance in self.test if utterance.clip not in clips),
        )


@dataclass(frozen=True)
class VowelDataset:
    corpus: Corpus
    classes: tuple[str, ...]
    split: GroupSplit
    train: LabeledTokens
    """A token for each of `split.train`."""
    test: LabeledTokens
    """A token for each of `split.test`."""

    @property
    def protocol(self) -> str:
        protocol = self.corpus.caveats + self.split.protocol
        utterances = self.split.train + self.split.test
        if count := sum(utterance.span is None for utterance in utterances):
            protocol += (
                f"; the vowel found automatically in {count:,} of {len(utterances):,} tokens"
            )
        return protocol


def prepare_dataset(config: VowelConfig) -> VowelDataset:
    """Read and split the corpus, and extract its tokens. One error lists all faulty clips."""
    corpus = _read_corpus(config)
    corpus = corpus.drop_faulty_clips(_find_ungrouped_clips(corpus))
    split = split_by_group(corpus, config.train_on, config.test_on, config.fold)
    train_batches, train_faults = load_token_batches(split.train, "training tokens")
    test_batches, test_faults = load_token_batches(split.test, "test tokens")

    faults = train_faults | test_faults
    corpus = replace(corpus, left_out=corpus.left_out + split.unused_counts)
    corpus, split = corpus.drop_faulty_clips(faults), split.drop_clips(faults)
    if not (config.skip_faulty and train_batches and test_batches):
        raise_for_faults(corpus.faults)
    for fault in corpus.faults:
        logger.warning("skipped %s", fault)
    classes = list_classes(split.train + split.test)
    _check_training_classes(classes, split, corpus.location)

    def label_tokens(batches: list[Tokens], utterances: Sequence[Utterance]) -> LabeledTokens:
        speakers = [split.get_speaker(utterance) for utterance in utterances]
        speaker_indices = {speaker: index for index, speaker in enumerate(dict.fromkeys(speakers))}
        return LabeledTokens(
            concatenate_tokens(batches),
            labels=torch.tensor([classes.index(utterance.label) for utterance in utterances]),
            speakers=torch.tensor([speaker_indices[speaker] for speaker in speakers]),
        )

    train, test = label_tokens(train_batches, split.train), label_tokens(test_batches, split.test)
    return VowelDataset(corpus, classes, split, train, test)


def get_group(utterance: Utterance) -> str:
    return utterance.group or NO_GROUP


def split_by_group(
    corpus: Corpus, train_on: Sequence[str], test_on: Sequence[str], fold: int
) -> GroupSplit:
    """Return the utterances of the groups `train_on` and `test_on`, with no speaker in both.

    Of the speakers who qualify for both splits, `fold` selects a fifth for testing, stratified by
    group. If the corpus marks test utterances, only those are tested.
    """
    check_fold(fold, [])
    train_groups = _resolve_groups(corpus, "train_on", train_on)
    test_groups = _resolve_groups(corpus, "test_on", test_on)
    canonical_speakers = find_canonical_speakers(corpus.utterances)

    def get_speaker(utterance: Utterance) -> Speaker:
        return canonical_speakers[Speaker.from_utterance(utterance)]

    official_test = [u for u in corpus.utterances if u.split == "test"]
    train = [u for u in corpus.utterances if get_group(u) in train_groups and u.split != "test"]
    test = [u for u in official_test or corpus.utterances if get_group(u) in test_groups]

    train_speakers = set(map(get_speaker, train))
    overlap = sorted(
        (get_group(u), get_speaker(u)) for u in test if get_speaker(u) in train_speakers
    )
    shared_speakers = list(dict.fromkeys(speaker for _, speaker in overlap))
    assignments = assign_splits(len(shared_speakers), fold, "speakers dealt apart")
    train_speakers -= {
        speaker
        for speaker, assignment in zip(shared_speakers, assignments, strict=True)
        if assignment.split == "test"
    }
    train = [u for u in train if get_speaker(u) in train_speakers]
    test = [u for u in test if get_speaker(u) not in train_speakers]

    notes = [f"trained on {'+'.join(train_groups)}, tested on {'+'.join(test_groups)}"]
    if official_test:
        notes.append(OFFICIAL)
    if assignments:
        notes.append(assignments[0].protocol + assignments[0].fold_suffix)
    protocol = "; ".join(notes + _describe_merged_speakers(corpus, canonical_speakers))
    if not (train and test):
        empty_split = "test" if train else "train"
        raise InputError(f"{corpus.location}: the {empty_split} split is empty ({protocol})")

    used_ids = {(u.corpus, u.id) for u in train + test}
    unused_counts = Counter(
        f"of the group {get_group(u)}, on neither side"
        for u in corpus.utterances
        if (u.corpus, u.id) not in used_ids
    )
    return GroupSplit(tuple(train), tuple(test), protocol, canonical_speakers, unused_counts)


def _read_corpus(config: VowelConfig) -> Corpus:
    if config.is_demo:
        write_demo(config.cache_dir, "vowels")
    try:
        corpus = config.corpus.read(skip_faulty=True)
        check_classes(corpus)
    except InputError as error:  # a reader names its keys without their command-line prefix
        message = re.sub(r"(?<= set )(?=encoding|columns)", "corpus.", str(error))
        raise InputError(message, error.hint) from error
    if corpus.level != "utterance":
        raise InputError(
            f"{corpus.location}: has timed segments; give each vowel a row and a label"
        )
    if config.is_demo:
        return replace(corpus, name="Korean vowels", location="the synthetic corpus")
    return corpus


def _find_ungrouped_clips(corpus: Corpus) -> dict[Clip, str]:
    """Return an error message for each clip without a group, unless no clip has one."""
    if not any(u.group for u in corpus.utterances):
        return {}
    return {
        u.clip: f"{corpus.location}: {u.id} has no group" for u in corpus.utterances if not u.group
    }


def _resolve_groups(corpus: Corpus, key: str, requested: Sequence[str]) -> list[str]:
    """Return the corpus's spelling of the groups that were `requested` by the config `key`."""
    speakers_by_group = defaultdict(set)
    for utterance in corpus.utterances:
        speakers_by_group[get_group(utterance)].add(Speaker.from_utterance(utterance))
    groups = sorted(speakers_by_group)
    if confusable := find_confusable_names(speakers_by_group):
        raise InputError(
            f"{corpus.location}: the groups {confusable[0]!r} and {confusable[1]!r} are nearly "
            "identical; use one spelling"
        )
    if list(requested) == [ALL_GROUPS]:
        return groups

    groups_by_casefold = {group.casefold(): group for group in groups}
    matches = {
        name: groups_by_casefold.get(normalize_unicode(name).casefold()) for name in requested
    }
    missing = [name for name, group in matches.items() if group is None]
    if requested and not missing:
        return list(dict.fromkeys(filter(None, matches.values())))
    if groups == [NO_GROUP]:
        raise InputError(
            f"{corpus.location}: has no groups; add a group column, or set train_on=all test_on=all"
        )
    cause = f"{corpus.location} has no group {missing[0]!r}" if missing else "no group is selected"
    available = ", ".join(f"{group} ({len(speakers_by_group[group])} speakers)" for group in groups)
    raise InputError(f"{key}=[{','.join(requested)}]: {cause}; the groups are {available:.400}")


def _describe_merged_speakers(corpus: Corpus, canonical_speakers: CanonicalSpeakers) -> list[str]:
    """Return protocol notes on merged speakers. Each may be a typo, but merging cannot leak."""
    memberships = {(Speaker.from_utterance(u), u.group) for u in corpus.utterances}
    sizes_by_reason = {
        "speaker ids are in several groups": Counter(speaker for speaker, _ in memberships),
        "sets of speakers share a recording": Counter(canonical_speakers.values()),
    }
    return [
        f"{count} {reason}, and each is taken for one person"
        for reason, sizes in sizes_by_reason.items()
        if (count := sum(size > 1 for size in sizes.values()))
    ]


def _check_training_classes(classes: Sequence[str], split: GroupSplit, location: str) -> None:
    speakers_by_class = defaultdict(set)
    for utterance in split.train:
        speakers_by_class[utterance.label].add(split.get_speaker(utterance))
    errors = [
        f"{location}: the class {name!r} has "
        f"{'only one' if speakers_by_class[name] else 'no'} training speaker ({split.protocol})"
        for name in classes
        if len(speakers_by_class[name]) < MIN_SPEAKERS_PER_CLASS
    ]
    if errors:
        hint = (
            f"each class needs {MIN_SPEAKERS_PER_CLASS} training speakers; "
            "select classes with corpus.classes=[...]"
        )
        raise InputError("\n".join(errors), hint)
    if len(classes) < 2:
        raise InputError(f"{location}: the only class is {classes[0]!r}; training needs at least 2")
