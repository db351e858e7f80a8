import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import parselmouth
import pytest
from matplotlib.image import imread
from parselmouth.praat import call

from mtlspeech import Recognizer
from mtlspeech.corpora.audio import read_audio
from tests.helpers import generate_noise, read_json, read_rows, run_command, write_audio, write_text


@pytest.fixture(autouse=True)
def _enter_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def audio_paths(tiny_iemocap):
    return sorted(tiny_iemocap.rglob("*.wav"))


@pytest.fixture
def long_file(audio_paths):
    return write_audio(
        Path("long.flac"), np.concatenate([read_audio(path) for path in audio_paths[:16]])
    )


def parse_json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_reproduces_stored_predictions(tiny_run, tiny_timit, tiny_iemocap):
    result = run_command("predict", tiny_run, tiny_timit, tiny_iemocap, "--format", "json")
    assert (result.status, "100/100" in result.err) == (0, True)
    by_path = {Path(line["path"]): line for line in parse_json_lines(result)}
    by_stem = {path.stem: line for path, line in by_path.items()}
    for row in read_rows(tiny_run / "predictions/emotion.csv"):
        emotion = by_stem[row["utterance"]]["emotion"]
        assert emotion["label"] == row["predicted"]
        stored = {name: float(row[f"p_{name}"]) for name in emotion["probabilities"]}
        assert emotion["probabilities"] == pytest.approx(stored, abs=1e-4)
    by_id = {f"{path.parent.name}_{path.stem}".lower(): line for path, line in by_path.items()}
    for row in read_rows(tiny_run / "predictions/phoneme.transcripts.csv"):
        segments = by_id[row["utterance"]]["phoneme"]["segments"]
        assert [segment["label"] for segment in segments] == row["decoded"].split()


def test_table_and_csv_match_recognizer(tiny_run, long_file):
    recognition = Recognizer.load(tiny_run, window=3)(long_file)
    emotion, phones = recognition.labels["emotion"], recognition.segments["phoneme"]
    table = run_command("predict", tiny_run, long_file, "--window=3").out.strip().splitlines()
    assert table[1].split()[:2] == ["emotion:", emotion.label]
    assert [line.split()[2] for line in table[-len(phones) :]] == [s.label for s in phones]

    text = run_command("predict", tiny_run, long_file, "--window=3", "--format=csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    expected = [("recording", 0, emotion.label)]
    expected += [("window", window.start, window.label) for window in emotion.windows]
    expected += [("segment", start, label) for start, _, label in phones]
    assert [(row["kind"], float(row["start"]), row["label"]) for row in rows] == expected
    assert float(rows[0]["p_sad"]) == emotion.probabilities["sad"]
    assert len(emotion.windows) > 2


@pytest.fixture
def special_model(tiny_run):
    """A model whose class names have characters that a spreadsheet, Praat or matplotlib parses."""
    directory = shutil.copytree(tiny_run / "model", Path("model"))
    card = read_json(directory / "model.json")
    for task in card["tasks"].values():
        task["classes"] = [f'={name}"한$\\x$' for name in task["classes"]]
    write_text(directory / "model.json", json.dumps(card))
    return directory


def test_praat_reads_the_textgrid_with_unchanged_labels(special_model, long_file):
    result = run_command("predict", special_model, long_file, "--format=textgrid")
    assert result.out.splitlines() == [str(Path("predictions/long.TextGrid"))]
    grid = parselmouth.read("predictions/long.TextGrid")
    recognition = Recognizer.load(special_model)(long_file)
    names = [call(grid, "Get tier name", tier) for tier in (1, 2, 3)]
    assert names == ["phoneme", "emotion over time", "emotion"]
    queries = ("Get start time of interval", "Get end time of interval", "Get label of interval")
    intervals = range(1, call(grid, "Get number of intervals", 1) + 1)
    actual = [tuple(call(grid, query, 1, n) for query in queries) for n in intervals]
    assert actual == list(recognition.segments["phoneme"])
    assert call(grid, "Get label of interval", 3, 1) == recognition.labels["emotion"].label


def test_csv_escapes_formulas_in_paths_and_labels(special_model, audio_paths):
    shutil.copy(audio_paths[0], "=cmd,1.wav")
    text = run_command("predict", special_model, "=cmd,1.wav", "--format=csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {(row["path"], row["label"][:2]) for row in rows} == {("'=cmd,1.wav", "'=")}


def test_plots_are_saved_and_keep_stdout_machine_readable(special_model, long_file):
    write_audio(Path("tick.wav"), np.zeros(3))
    result = run_command("predict", special_model, long_file, "tick.wav", "--plot", "--format=json")
    assert (result.status, len(parse_json_lines(result))) == (0, 2)
    assert imread("predictions/long.png").std() > imread("predictions/tick.png").std() > 0


def test_invalid_files_are_reported_and_others_are_predicted(tiny_run, audio_paths):
    Path("in").mkdir(), Path("empty").mkdir()
    for name in ("a.wav", "z.wav"):
        shutil.copy(audio_paths[0], f"in/{name}")
    write_text(Path("in/b.wav"), "no audio"), write_text(Path("in/notes.txt"), "ignored")
    write_text(Path("in/d.m4a"), "a voice memo")
    write_audio(Path("in/c.wav"), np.append(generate_noise(100), np.nan), subtype="FLOAT")
    result = run_command("predict", tiny_run, "in", "missing.wav", "empty", "--format=json")
    first, last = parse_json_lines(result)
    assert (Path(first.pop("path")).name, Path(last.pop("path")).name) == ("a.wav", "z.wav")
    assert first["phoneme"] == last["phoneme"]
    errors = [line for line in result.err.splitlines() if line.startswith("error")]
    causes = [
        "empty: has no audio",
        "b.wav: unreadable",
        "c.wav: has samples",
        "d.m4a: libsndfile cannot",
        "missing.wav: No such",
    ]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert result.status == 1


def test_equal_stems_get_distinct_output_paths(tiny_run):
    names = ["x/a.wav", "y/a.wav", "y/a.flac", "y/b.1.wav"]
    for name in names:
        write_audio(Path(name))
    run_command("predict", tiny_run, *names, "x/a.wav", "--format=json", "--out=out")
    saved = {p.as_posix(): Path(read_json(p)["path"]).as_posix() for p in Path("out").rglob("*.*")}
    assert saved == {
        "out/x/a.json": "x/a.wav",
        "out/y/a.wav.json": "y/a.wav",
        "out/y/a.flac.json": "y/a.flac",
        "out/b.1.json": "y/b.1.wav",
    }


def test_existing_textgrid_is_not_overwritten(tiny_run, audio_paths):
    shutil.copy(audio_paths[0], "a.wav")
    existing_path = write_text(Path("a.TextGrid"), "manual corrections")
    for _ in range(2):
        result = run_command("predict", tiny_run, "a.wav", "--format=textgrid", "--out=.")
        assert result.out.split() == ["a-2.TextGrid"]
    assert existing_path.read_text(encoding="utf-8") == "manual corrections"


def test_sweep_directory_error_suggests_a_run(tiny_run, audio_paths):
    shutil.copytree(tiny_run / "model", "sweep/first/model")
    result = run_command("predict", "sweep", audio_paths[0])
    assert (result.status, result.out) == (1, "")
    assert "choose one, such as sweep" in result.err


def test_device_is_selected_or_rejected(tiny_run, audio_paths):
    default, on_cpu = (
        parse_json_lines(run_command("predict", tiny_run, audio_paths[0], "--format=json", *flags))[
            0
        ]["emotion"]
        for flags in ([], ["--device", "cpu"])
    )
    assert on_cpu["probabilities"] == pytest.approx(default["probabilities"], abs=1e-4)
    result = run_command("predict", tiny_run, audio_paths[0], "--device", "cuda:99")
    assert (result.status, result.out) == (1, "")
    assert "device=cuda:99: should be one of auto, cpu" in result.err


def test_imports_neither_lightning_nor_hydra(tiny_run, audio_paths):
    arguments = [
        sys.executable,
        "-Ximporttime",
        "-m",
        "mtlspeech",
        "predict",
        tiny_run,
        audio_paths[0],
    ]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in log.splitlines()}
    assert "torch" in imported
    assert not imported & {"lightning", "hydra", "omegaconf", "matplotlib", "torchmetrics"}
