from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from mtlspeech.corpora.corpus import Corpus, Span, Utterance
from mtlspeech.corpora.splits import SplitRequest, split_tasks
from mtlspeech.errors import InputError


def build_corpus(name, speakers, clips=2, files=None, session=lambda _: None, split=lambda _: None):
    utterances = [
        Utterance(
            name,
            f"{speaker}_{clip}",
            Path(files or name, f"{number}_{clip}.wav"),
            speaker,
            "sad",
            session=session(speaker),
            split=split(speaker),
        )
        for number, speaker in enumerate(speakers)
        for clip in range(clips)
    ]
    return Corpus(name, "utterance", tuple(utterances), name)


def split_speakers(fold=0, method="speaker", **corpora):
    """Return the speaker ids by task and split."""
    requests = {
        task: [SplitRequest(corpus, method, f"{task}.")] for task, corpus in corpora.items()
    }
    speakers = defaultdict(lambda: defaultdict(set))
    for task, partition in split_tasks(requests, fold).items():
        for utterance, split in zip(corpora[task].utterances, partition.splits, strict=True):
            speakers[task][split].add(utterance.speaker)
    return speakers


ACTORS = [f"Ses0{session}{sex}" for session in range(1, 6) for sex in "FM"]
SESSION_CORPUS = build_corpus("iemocap", ACTORS, session=lambda speaker: speaker[:5])


def test_speaker_index_plus_fold_selects_the_group():
    speakers_by_split = split_speakers(fold=2, task=build_corpus("c", "gfedcbahi"))["task"]
    assert speakers_by_split == {"test": set("di"), "validation": set("e"), "train": set("abcfgh")}


@given(st.sets(st.text("abc123", min_size=1, max_size=4), min_size=3, max_size=30))
def test_folds_are_disjoint_and_test_each_speaker_once(speakers):
    test_counts = Counter()
    for fold in range(min(5, len(speakers))):
        speakers_by_split = split_speakers(fold, task=build_corpus("c", speakers))["task"]
        assert len(speakers_by_split) == 3
        assert sum(map(len, speakers_by_split.values())) == len(speakers)
        test_counts.update(speakers_by_split["test"])
    assert test_counts == Counter(speakers)


def test_sessions_are_not_divided():
    speakers_by_split = split_speakers(fold=1, task=SESSION_CORPUS)["task"]
    assert (speakers_by_split["test"], speakers_by_split["validation"]) == (
        {"Ses05F", "Ses05M"},
        {"Ses01F", "Ses01M"},
    )


@pytest.mark.parametrize("fold", range(5))
def test_task_on_the_same_files_follows_the_session_split(fold):
    renamed = build_corpus("mine", [f"p{9 - n}" for n in range(10)], files="iemocap")
    speakers_by_task = split_speakers(fold, sex=renamed, emotion=SESSION_CORPUS)
    assert speakers_by_task["emotion"] == split_speakers(fold, emotion=SESSION_CORPUS)["emotion"]
    for split, actors in speakers_by_task["emotion"].items():
        assert speakers_by_task["sex"][split] == {f"p{9 - ACTORS.index(actor)}" for actor in actors}


@pytest.mark.parametrize("fold", range(5))
def test_tasks_with_shared_speakers_are_split_jointly(fold):
    speakers_by_task = split_speakers(
        fold, one=build_corpus("c", "abcdefg"), other=build_corpus("c", "cdefghij", files="other")
    )
    for split, speakers in speakers_by_task["one"].items():
        assert speakers & set("cdefg") == speakers_by_task["other"][split] & set("cdefg")


def test_equal_ids_in_two_corpora_are_different_speakers():
    speakers_by_task = split_speakers(
        one=build_corpus("c", "abcde"), other=build_corpus("d", "bcdef")
    )
    assert (speakers_by_task["one"]["test"], speakers_by_task["other"]["test"]) == ({"a"}, {"b"})


@pytest.mark.parametrize("method", ["speaker", "random"])
def test_official_split_takes_precedence_in_all_tasks(method):
    official_splits = {"a": "train", "b": "train", "c": "test", "d": "validation"}
    official = build_corpus("c", "abcd", split=official_splits.get)
    speakers_by_task = split_speakers(3, method, one=official, other=build_corpus("c", "abcd"))
    assert speakers_by_task["one"] == speakers_by_task["other"]
    assert speakers_by_task["one"] == {"train": {"a", "b"}, "test": {"c"}, "validation": {"d"}}


def test_random_split_proportions_and_protocol():
    request = {"task": [SplitRequest(build_corpus("c", "ab", clips=50), "random", "task.")]}
    folds = [split_tasks(request, fold)["task"] for fold in range(5)]
    assert Counter(folds[0].splits) == {"train": 60, "validation": 20, "test": 20}
    assert "random" in folds[0].protocol
    assert split_speakers(0, "random", task=request["task"][0].corpus)["task"]["test"] == {"a", "b"}
    for splits in zip(*(fold.splits for fold in folds), strict=True):
        assert splits.count("test") == 1


def test_random_split_conflicts_with_a_speaker_split():
    requests = {
        "a": [SplitRequest(SESSION_CORPUS, "random", "a.")],
        "b": [SplitRequest(SESSION_CORPUS, "speaker", "b.")],
    }
    with pytest.raises(InputError, match=r"a\.split=random would train on speakers that b tests"):
        split_tasks(requests, 0)


def test_too_few_speakers_error_suggests_random_split():
    with pytest.raises(InputError, match=r"train split of task is empty.*task\.split=random"):
        split_speakers(task=build_corpus("c", "ab"))


def test_leave_one_speaker_out_validates_on_the_session_partner():
    for fold, actor in enumerate(ACTORS):
        speakers_by_split = split_speakers(fold, "leave_one_speaker_out", task=SESSION_CORPUS)[
            "task"
        ]
        assert speakers_by_split["test"] == {actor}
        assert speakers_by_split["validation"] == {
            other for other in ACTORS if other[:5] == actor[:5]
        } - {actor}
        assert len(speakers_by_split["train"]) == 8
    with pytest.raises(InputError, match="fold=10: should be less than 10"):
        split_speakers(10, "leave_one_speaker_out", task=SESSION_CORPUS)


def test_too_few_sessions_error_suggests_leave_one_speaker_out():
    two_sessions = replace(SESSION_CORPUS, utterances=SESSION_CORPUS.utterances[:8])
    with pytest.raises(InputError, match=r"too few sessions.*task\.split=leave_one_speaker_out"):
        split_speakers(task=two_sessions)
    assert split_speakers(2, "leave_one_speaker_out", task=two_sessions)["task"]["train"] == set(
        ACTORS[:2]
    )


def test_sessions_are_ignored_if_a_speaker_has_several():
    plain = build_corpus("c", "abcde")
    utterances = tuple(replace(u, session=u.id[-1]) for u in plain.utterances)
    assert split_speakers(task=replace(plain, utterances=utterances)) == split_speakers(task=plain)


def test_validation_is_taken_from_train_if_unspecified():
    corpus = build_corpus("c", "abcdefghijk", split=lambda s: "test" if s == "k" else "train")
    folds = [split_speakers(fold, task=corpus)["task"] for fold in range(5)]
    assert [speakers_by_split["test"] for speakers_by_split in folds] == [{"k"}] * 5
    assert sorted(
        s for speakers_by_split in folds for s in speakers_by_split["validation"]
    ) == list("abcdefghij")


def test_pooling_preserves_each_corpus_split():
    corpora = [build_corpus("c", "abcdefg"), build_corpus("d", "abcd")]
    pool = [SplitRequest(corpus, "speaker", corpus.name) for corpus in corpora]
    separate_splits = [split_tasks({"task": [request]}, 1)["task"].splits for request in pool]
    assert split_tasks({"task": pool}, 1)["task"].splits == separate_splits[0] + separate_splits[1]


def test_random_split_keeps_overlapping_spans_together():
    spans = [
        Span(start + shift, start + shift + 2) for start in range(0, 100, 5) for shift in (0, 1)
    ]
    clips = [Utterance("c", str(span), Path("long.wav"), "a", "sad", span=span) for span in spans]
    request = SplitRequest(Corpus("c", "utterance", tuple(clips), "c"), "random", "")
    splits = split_tasks({"task": [request]}, 0)["task"].splits
    assert Counter(splits) == {"train": 24, "validation": 8, "test": 8}
    assert splits[::2] == splits[1::2]


@st.composite
def generate_overlapping_corpora(draw):
    """Generate corpora that randomly share names, ids and files, with or without sessions."""
    corpora = {}
    for task in "xyz":
        name, style = draw(st.sampled_from("ab")), draw(st.sampled_from(["plain", "sessions"]))
        speakers = draw(st.sets(st.integers(0, 30), min_size=12))
        files = draw(st.sampled_from(["separate", "common"]))
        utterances = tuple(
            Utterance(
                name,
                str(n),
                Path(f"{n + (task == 'x')}.wav" if files == "common" else f"{task}{n}.wav"),
                str(n),
                "sad",
                session=f"s{n // 2}" if style == "sessions" else None,
            )
            for n in sorted(speakers)
        )
        corpora[task] = Corpus(name, "utterance", utterances, task)
    return corpora


@given(
    generate_overlapping_corpora(),
    st.integers(0, 4),
    st.sampled_from(["speaker", "leave_one_speaker_out"]),
)
def test_no_speaker_or_file_is_in_two_splits(corpora, fold, method):
    requests = {task: [SplitRequest(corpus, method, task)] for task, corpus in corpora.items()}
    try:
        partitions = split_tasks(requests, fold)
    except InputError:
        reject()
    splits_by_key = defaultdict(set)
    for task, partition in partitions.items():
        for u, split in zip(corpora[task].utterances, partition.splits, strict=True):
            splits_by_key[u.corpus, u.speaker].add(split)
            splits_by_key[u.audio].add(split)
    assert {len(splits) for splits in splits_by_key.values()} == {1}
