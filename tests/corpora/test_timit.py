from collections import Counter
from itertools import product

import pytest

from mtlspeech.corpora.corpus import SPLITS
from mtlspeech.corpora.demo import SENTENCES
from mtlspeech.corpora.readers.timit import (
    CORE_TEST_SPEAKERS,
    DEVELOPMENT_SPEAKERS,
    FOLDING,
    TimitReader,
    read_phones,
)
from mtlspeech.errors import InputError
from tests.helpers import write_audio, write_text

PHONES = "0 800 h#\n800 1600 q\n1600 2400 ao\n2400 3200 tcl\n3200 4000 t\n4000 4800 h#\n"


def write_recording(root, stem, phones=PHONES):
    write_audio(root / f"{stem}.WAV", format="NIST")
    return write_text(root / f"{stem}.PHN", phones)


@pytest.fixture(scope="module")
def complete_timit(tmp_path_factory):
    labels, root = (
        write_recording(tmp_path_factory.mktemp("one"), "A"),
        tmp_path_factory.mktemp("complete"),
    )
    test_speakers = [*DEVELOPMENT_SPEAKERS, *CORE_TEST_SPEAKERS, *(f"f{n}" for n in range(94))]
    for speaker in [f"TRAIN/DR1/m{n}" for n in range(462)] + [
        f"TEST/DR1/{s}" for s in test_speakers
    ]:
        (root / speaker).mkdir(parents=True)
        for sentence, suffix in product(SENTENCES, (".PHN", ".WAV")):
            (root / speaker / f"{sentence}{suffix}").hardlink_to(labels.with_suffix(suffix))
    return root


def test_tables_have_the_published_sizes():
    assert (len(FOLDING), len(set(FOLDING.values()) - {None})) == (61, 39)
    assert (len(set(DEVELOPMENT_SPEAKERS)), len(set(CORE_TEST_SPEAKERS))) == (50, 24)
    assert not set(DEVELOPMENT_SPEAKERS) & set(CORE_TEST_SPEAKERS)


def test_phones_are_folded_and_timed_in_seconds(tmp_path):
    segments = read_phones(write_text(tmp_path / "a.phn", PHONES))
    assert [segment.label for segment in segments] == ["sil", None, "aa", "sil", "t", "sil"]
    assert segments[2][:2] == (0.1, 0.15)


def test_official_split_ignores_directories_above_the_root(tmp_path):
    root = tmp_path / "test" / "dr1"
    for speaker in ("TRAIN/DR1/FCJF0", "TEST/DR1/FAKS0", "TEST/DR1/FELC0", "TEST/DR1/MSTK0"):
        write_recording(root, f"{speaker}/SX37")
        write_recording(root, f"{speaker}/SA1")
    corpus = TimitReader(root=root).read()
    assert {(u.id, u.speaker, u.split) for u in corpus.utterances} == {
        ("fcjf0_sx37", "fcjf0", "train"),
        ("faks0_sx37", "faks0", "validation"),
        ("felc0_sx37", "felc0", "test"),
    }
    assert corpus.left_out["SA sentences"] == 4
    assert len(TimitReader(root=root, include_sa=True).read().utterances) == 6
    assert [u.split for u in TimitReader(root=root / "TRAIN").read().utterances] == [None]


@pytest.mark.parametrize(
    ("include_sa", "sizes"), [(False, (3696, 400, 192)), (True, (4620, 500, 240))]
)
def test_complete_corpus_has_the_published_split_sizes(complete_timit, include_sa, sizes):
    corpus = TimitReader(root=complete_timit, include_sa=include_sa).read()
    assert Counter(u.split for u in corpus.utterances) == dict(zip(SPLITS, sizes, strict=True))
    assert not corpus.partial


def test_real_nltk_sample(real_speech):
    corpus = TimitReader(root=real_speech / "timit-sample").read()
    speakers = Counter(utterance.speaker for utterance in corpus.utterances)
    assert (len(speakers), speakers["fvmh0"], set(speakers.values())) == (16, 8, {8})
    assert {utterance.split for utterance in corpus.utterances} == {None}
    assert (len(corpus.classes), corpus.synthetic, corpus.partial) == (39, False, True)


def test_all_faulty_files_are_reported(tmp_path):
    write_recording(tmp_path, "dr1-faaa0/SX1", "0 800 h#\n800 oops\n")
    write_recording(tmp_path, "dr1-faaa0/SX2", "0 800 zz\n")
    write_recording(tmp_path, "dr1-faaa0/SX3", "")
    write_recording(tmp_path, "dr1-faaa0/SX4", "0 48000 h#\n")
    write_recording(tmp_path, "dr1-faaa0/SX5").with_suffix(".WAV").unlink()
    write_recording(tmp_path, "dr1-faaa0/SX6", "900 800 h#\n")
    with pytest.raises(InputError) as error:
        TimitReader(root=tmp_path).read()
    expected = [
        "SX1.PHN, line 2: expected",
        "SX2.PHN, line 1: 'zz' is not a TIMIT phone",
        "SX3.PHN: has no phones",
        "SX4.WAV: lasts 0.30 s, but its labels end at 3.00 s",
        "SX5.PHN: no audio",
        "SX6.PHN, line 1: the phone ends before",
    ]
    for line, text in zip(str(error.value).splitlines(), expected, strict=True):
        assert text in line
