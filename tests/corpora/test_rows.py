"""The reader of in-memory rows, compared with the manifest reader."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from mtlspeech.corpora.audio import read_audio
from mtlspeech.corpora.readers import build_reader
from mtlspeech.corpora.readers.manifest import ManifestReader
from mtlspeech.corpora.readers.rows import build_rows_reader
from mtlspeech.errors import InputError
from tests.helpers import generate_noise, write_audio, write_text

SAMPLES = generate_noise(0.3)
MANIFEST = """path,corpus,speaker,label,session,start,end,Age
a.wav,rows,7,sad,1,0.1,0.25,23.5
b.wav,rows,8,happy,,,,
"""
ROWS = [
    {"path": "a.wav", "speaker": 7, "label": "sad", "session": 1}
    | {"start": 0.1, "end": np.float32(0.25), "Age": 23.5},
    {"path": "b.wav", "speaker": 8, "label": "happy", "session": None, "start": float("nan")},
]


class FakeDecoder:
    """The interface of `datasets`'s audio decoder: indexable, but not a mapping."""

    def __getitem__(self, key):
        return {"array": SAMPLES, "sampling_rate": 16_000}[key]


class FakeDataset(list):
    """The interface of a `datasets.Dataset` whose `label` column is a `ClassLabel`."""

    features = {"label": SimpleNamespace(names=["sad", "happy"], int2str=None), "speaker": None}


@pytest.fixture
def build(tmp_path, monkeypatch):
    for name in "ab":
        write_audio(tmp_path / f"{name}.wav")
    monkeypatch.chdir(tmp_path)
    return lambda rows, **settings: build_rows_reader(
        rows, settings, "data['emotion']", tmp_path / "audio"
    )


def make_row(array=SAMPLES, rate=16_000, **cells):
    audio = {"array": array, "sampling_rate": rate}
    return {"audio": audio, "speaker": "ann", "label": "sad"} | cells


@pytest.mark.parametrize(
    "convert", [list, iter, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()]
)
def test_rows_equal_the_same_manifest(build, tmp_path, convert):
    expected = ManifestReader(root=write_text(tmp_path / "m.csv", MANIFEST)).read()
    corpus = build(convert(ROWS)).read()
    assert corpus.utterances == expected.utterances
    assert [u.annotations for u in corpus.utterances] == [{"age": "23.5"}, {"age": ""}]
    assert (corpus.name, corpus.location) == ("rows", "data['emotion']")


def test_manifest_settings_apply(build, tmp_path):
    rows = [
        {"Speech": make_row()["audio"], "speaker": "a", "mood": 1},
        {"Speech": "c.wav", "speaker": "b", "mood": 2},
    ]
    audio_path = write_audio(tmp_path / "root/c.wav")
    columns = {"path": "speech", "label": "mood"}
    corpus = build(rows, root="root", columns=columns, labels={1: None, 2: "sad"}).read()
    assert [(u.audio, u.label) for u in corpus.utterances] == [(audio_path, "sad")]
    assert corpus.left_out == {"labelled 1": 1}


@pytest.mark.parametrize(
    "audio",
    [
        {"array": SAMPLES, "sampling_rate": 16_000, "path": "missing.mp3"},
        {"array": SAMPLES.tolist(), "sampling_rate": 16_000.0},
        {"array": torch.tensor(SAMPLES, requires_grad=True), "sampling_rate": torch.tensor(16_000)},
        {"array": np.stack([SAMPLES, SAMPLES]), "sampling_rate": np.int64(16_000)},
        FakeDecoder(),
    ],
)
def test_array_is_saved_losslessly(build, audio):
    (utterance,) = build([make_row(audio=audio, path="b.wav")]).read().utterances
    np.testing.assert_array_equal(read_audio(utterance.audio), SAMPLES)
    assert not utterance.annotations


def test_array_keeps_its_sampling_rate(build):
    (utterance,) = build([make_row(rate=8000)]).read().utterances
    assert (soundfile.info(utterance.audio).samplerate, utterance.duration) == (8000, 0.6)


def test_audio_cell_accepts_a_path_or_file_bytes(build, tmp_path):
    content = write_audio(tmp_path / "c.flac").read_bytes()
    cells = [{"path": "x.flac", "bytes": content}, {"path": "a.wav", "bytes": None}]
    rows = [make_row(audio=cell) for cell in [*cells, tmp_path / "b.wav"]]
    paths = {utterance.audio for utterance in build(rows).read().utterances}
    (saved_path,) = (tmp_path / "audio").iterdir()
    assert paths == {saved_path, tmp_path / "a.wav", tmp_path / "b.wav"}
    assert saved_path.read_bytes() == content


def test_audio_is_saved_once_and_ids_are_row_indices(build, tmp_path):
    rows = [make_row(generate_noise(0.1, seed % 3)) for seed in range(11)]
    corpus = build(rows).read()
    assert [u.id for u in corpus.utterances] == [f"{index:02}" for index in range(11)]
    inodes = {path: path.stat().st_ino for path in (tmp_path / "audio").iterdir()}
    assert len(inodes) == 3
    assert not any(b"PEAK" in path.read_bytes()[:100] for path in inodes), "has a timestamp"
    assert build(rows).read().utterances == corpus.utterances
    assert {path: path.stat().st_ino for path in (tmp_path / "audio").iterdir()} == inodes
    relocated = build_rows_reader(rows, {}, "data", tmp_path / "other").read()
    assert relocated.compute_digest() == corpus.compute_digest()


def test_class_label_column_gives_class_names(build):
    rows = FakeDataset(make_row(label=label, speaker=0) for label in (1, torch.tensor(0), -1))
    corpus = build(rows).read(skip_faulty=True)
    assert [(u.speaker, u.label) for u in corpus.utterances] == [("0", "happy"), ("0", "sad")]
    assert corpus.faults == ("data['emotion'], row 2: has no label",)


@pytest.mark.parametrize(
    "segments",
    [
        '[[0, 0.1, "a"], [0.1, 0.3, null]]',
        [(0, 0.1, "a"), (np.float64(0.1), 0.3, None)],
        [{"start": 0, "end": 0.1, "label": "a"}, {"label": None, "end": 0.3, "start": 0.1}],
        {"start": [0, 0.1], "end": [0.1, 0.3], "label": ["a", None]},
    ],
)
def test_segment_forms(build, segments):
    reader = build(pd.DataFrame([{"path": "a.wav", "speaker": "ann", "segments": segments}]))
    assert reader.level == "frame"
    assert reader.read().utterances[0].segments == ((0, 0.1, "a"), (0.1, 0.3, None))


def test_faulty_rows_are_reported_by_index_or_skipped(build):
    rows_and_causes = [
        (make_row(np.array([0.1, np.nan])), "finite floats"),
        (make_row([[0.1], [0.1, 0.2]]), "cannot be converted"),
        (make_row(rate=None), "sampling_rate=None"),
        (make_row(rate=16), "rate=16"),
        (make_row(audio=SAMPLES), "audio has type ndarray"),
        (make_row(audio={"bytes": b"text"}), "unreadable audio"),
        (make_row(audio=None), "has no path"),
        (make_row(audio="missing.wav"), "missing.wav: No such file"),
        (make_row(speaker=pd.NA), "has no speaker"),
        (make_row(label=["sad"]), "columns.label=label: the cell has type list"),
        (make_row(Label="happy"), "differ only in case"),
        (make_row(segments=[(0, 1)]), "segments should be a list of (start, end, label)"),
        (("a.wav", "ann", "sad"), "has type tuple"),
    ]
    reader = build([row for row, _ in rows_and_causes] + [make_row()])
    with pytest.raises(InputError) as error:
        reader.read()
    lines = str(error.value).splitlines()
    for index, (line, (_, cause)) in enumerate(zip(lines, rows_and_causes, strict=True)):
        assert line.startswith(f"data['emotion'], row {index}: ")
        assert cause in line
    assert [u.id for u in reader.read(skip_faulty=True).utterances] == ["13"]


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([], {}, "has no rows"),
        ("m.csv", {}, "has type str; expected an iterable of mappings"),
        ({"train": ROWS}, {}, "has type dict; expected"),
        ([1, 2], {}, "row 0: has type int"),
        ([{"path": "a.wav", "label": "sad"}], {}, "no column 'speaker'"),
        (ROWS, {"tier": "phones"}, "tier: no such setting"),
    ],
)
def test_invalid_data_is_rejected(build, rows, settings, cause):
    with pytest.raises(InputError, match=rf"data\['emotion'\].*{cause}"):
        build(rows, **settings).read()


def test_repr_identifies_the_data_and_model_dump_omits_it(build):
    variants = [make_row(), make_row(label="happy"), make_row(-SAMPLES), make_row(age=3)]
    readers = [build([row]) for row in variants] + [build([make_row()], classes=["sad"])]
    assert len(set(map(repr, readers))) == len(readers)
    assert repr(build([make_row()])) == repr(readers[0])
    assert "ann" not in json.dumps(readers[0].model_dump(mode="json", exclude={"root"}))
    assert readers[0].model_dump() == readers[1].model_dump()


def test_reader_and_corpus_can_be_pickled(build):
    reader = build(ROWS)
    corpus = reader.read()
    assert pickle.loads(pickle.dumps(reader)).read() == pickle.loads(pickle.dumps(corpus))


def test_rows_reader_is_not_selectable_by_name():
    with pytest.raises(InputError, match="corpus=rows: should be one of"):
        build_reader("rows", {"root": "."})
