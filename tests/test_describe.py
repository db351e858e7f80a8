import shutil

import pytest
import soundfile

from mtlspeech.corpora.readers import get_readers
from tests.helpers import run_command, write_text


def run_describe(*arguments):
    result = run_command("describe", *arguments)
    assert result.status == 0, result.err
    return [" ".join(line.split()) for line in result.out.splitlines()]


def test_prints_counts_splits_majority_class_and_exclusions(tiny_iemocap):
    lines = run_describe("iemocap", tiny_iemocap, "fold=3")
    assert "synthetic" in lines[0]
    assert lines[1].startswith("50 utterances")
    for line in (
        "happy 20 40.0%",
        "4 classes. The majority class is happy, with 40.0% of the utterances.",
        "Protocol: by session, fold 3 of 5",
        "excited 10 1,041",
        "This is a partial copy.",
        "labelled frustrated 10",
    ):
        assert line in lines
    splits = [line.split() for line in lines if line.startswith(("train", "validation", "test"))]
    assert [(row[1], row[3]) for row in splits] == [("30", "6"), ("10", "2"), ("10", "2")]


def test_real_corpus_duration_and_published_counts(real_speech):
    seconds = sum(soundfile.info(path).duration for path in (real_speech / "emodb/wav").iterdir())
    lines = run_describe("emodb", real_speech / "emodb")
    assert f"339 utterances, {seconds / 3600:.2f} hours, 10 speakers" in lines
    assert "The counts match the published ones." in lines


def test_settings_use_the_override_syntax(tiny_iemocap):
    settings = [
        "classes=[화남,frustrated]",
        "labels={angry:화남, 기쁨:null}",
        "split=leave_one_speaker_out",
    ]
    lines = run_describe("iemocap", tiny_iemocap, *settings, "fold=9")
    assert {"화남 10 50.0%", "Protocol: leave one speaker out, fold 9 of 10"} <= set(lines)


def test_corpus_with_too_few_speakers_is_described(tiny_iemocap):
    lines = run_describe("iemocap", tiny_iemocap / "Session1")
    assert any(line.startswith("No splits") and "add split=random" in line for line in lines)


@pytest.mark.parametrize("name", ["timit", "iemocap"])
def test_csv_output_round_trips(request, tmp_path, name):
    root = request.getfixturevalue(f"tiny_{name}")
    manifest = write_text(tmp_path / "m.csv", run_command("describe", name, root, "--csv").out)
    assert manifest.read_text(encoding="utf-8").startswith("utterance,path,corpus,speaker,label,")
    original, reloaded = (
        get_readers()[name](root=root).read(),
        get_readers()["csv"](root=manifest).read(),
    )
    for field in ("utterances", "level", "licences", "synthetic"):
        assert getattr(reloaded, field) == getattr(original, field)


def test_faults_are_errors_unless_skipped(tiny_timit, tmp_path):
    root = shutil.copytree(tiny_timit, tmp_path / "copy")
    for path in root.glob("TEST/*/*/SX11.WAV"):
        path.write_bytes(path.read_bytes()[:3000])
    result = run_command("describe", "timit", root, "--csv")
    assert (result.status, result.out, result.err.count("SX11.WAV: truncated")) == (1, "", 2)
    assert "skip_faulty=true" in result.err
    assert "faulty 2" in run_describe("timit", root, "skip_faulty=true")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["emodb", "."], "no emodb utterances"),
        (["csv", "."], "a directory; give the manifest"),
        (["timit", "nowhere"], "nowhere: no such directory"),
        (["timit", ".", "tier=words"], "tier: no such setting"),
        (["timit", ".", "fold=7"], "fold=7: should be less than 5"),
        (["timit", ".", "include_sa"], "not a valid KEY=VALUE"),
        (["emodb", ".", "classes=sad,happy"], "put a list in [brackets]"),
        (["csv", "a.csv", "encoding=klingon"], "encoding=klingon: should be an encoding"),
    ],
)
def test_invalid_arguments_are_rejected(monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run_command("describe", *arguments)
    assert result.status == 1
    assert message in result.err
