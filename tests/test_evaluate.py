import json
import shutil

import pytest

from mtlspeech import InputError, Recognizer, evaluate_model
from mtlspeech.corpora.audio import read_audio
from tests.helpers import (
    generate_noise,
    read_json,
    read_rows,
    run_command,
    train_successfully,
    write_audio,
    write_text,
)


def run_evaluate(*arguments):
    result = run_command("evaluate", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("task", "corpus"), [("phoneme", "timit"), ("emotion", "iemocap")])
def test_training_corpus_is_scored_on_its_test_speakers_only(tiny, tiny_run, task, corpus):
    actual = run_evaluate(tiny_run, task, corpus, tiny[f"{task}.root"])
    stored = read_json(tiny_run / "results.json")["tasks"][task]
    assert actual.keys() == stored.keys()
    assert actual["utterances"]["test"] == stored["utterances"]["test"]
    rows = read_rows(tiny_run / "predictions" / f"{task}.csv")
    is_correct = [
        r["label"] == r["predicted"] for r in rows if r["label"] not in stored["untrained_classes"]
    ]
    assert actual["test"]["accuracy"] == pytest.approx(sum(is_correct) / len(is_correct))
    assert any("speakers that the model learnt from" in reason for reason in actual["left_out"])


@pytest.fixture
def manifest(tiny_iemocap, tmp_path):
    """Six new speakers, and a seventh with a copy of one of the model's training recordings."""
    rows = ["path,speaker,label"]
    for index, label in enumerate(["Sad", "joy", "bored"] * 6):
        write_audio(tmp_path / f"{index}.wav", generate_noise(0.5, seed=index))
        rows.append(f"{index}.wav,s{index // 3},{label}")
    shutil.copy(next(tiny_iemocap.glob("Session4/**/*000.wav")), tmp_path / "renamed.wav")
    write_audio(tmp_path / "new.wav", generate_noise(0.5, seed=99))
    return write_text(tmp_path / "m.csv", "\n".join([*rows, "renamed.wav,x,Sad", "new.wav,x,Sad"]))


def test_classes_match_by_name_and_exclusions_are_counted(tiny_run, manifest):
    actual = run_evaluate(tiny_run, "emotion", "csv", manifest, "labels={joy:happy}")
    assert actual["utterances"] == {"test": 12}
    assert actual["left_out"] == {
        "labelled bored": 6,
        "utterances by 1 speakers that the model learnt from": 2,
    }
    assert "can also predict angry neutral" in actual["protocol"]
    table = run_command("evaluate", tiny_run, "emotion", "csv", manifest).out
    assert "recall of sad" in table
    assert "Left out 6 labelled joy." in table


def test_undecodable_audio_is_reported_or_skipped(tiny_run, manifest):
    write_audio(manifest.with_name("0.wav"), 1e9 * generate_noise(0.5), subtype="FLOAT")
    result = run_command("evaluate", tiny_run, "emotion", "csv", manifest)
    assert result.status == 1
    assert "0.wav: has samples" in result.err
    assert run_evaluate(tiny_run, "emotion", "csv", manifest, "skip_faulty=true")["skipped"] == 1


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("accent", [], "no such task; the model has phoneme, emotion"),
        ("phoneme", [], "but phoneme needs timed segments"),
        ("emotion", ["classes=[joy]"], "none of its classes (joy) is the model's"),
        ("emotion", ["--device=cuda:99"], "device=cuda:99: should be one of auto, cpu"),
        ("emotion", ["fold=1"], "fold: no such setting"),
    ],
)
def test_invalid_input_is_reported(tiny_run, manifest, task, settings, cause):
    result = run_command("evaluate", tiny_run, task, "csv", manifest, *settings)
    assert result.status == 1
    assert cause in result.err


def test_metric_is_the_runs_or_else_the_default(tiny, tiny_iemocap, tmp_path):
    train_successfully(tmp_path, tiny | {"tasks": "[emotion]", "emotion.metric": "accuracy"})
    arguments = "emotion", "iemocap", tiny_iemocap
    assert run_evaluate(tmp_path, *arguments)["metric"] == "accuracy"
    assert run_evaluate(tmp_path / "model", *arguments)["metric"] == "unweighted_accuracy"


def test_evaluate_model_scores_the_recognizers_predictions(tiny_run, tiny_iemocap):
    recognizer, rows = Recognizer.load(tiny_run), []
    for index, path in enumerate(sorted(tiny_iemocap.rglob("*.wav"))[:8]):
        audio = {"array": read_audio(path)[160:], "sampling_rate": 16_000}
        label = recognizer(audio).labels["emotion"].label
        if index < 3:
            label = "happy" if label == "sad" else "sad"
        rows.append({"audio": audio, "speaker": f"s{index % 2}", "mood": label})
    result = evaluate_model(tiny_run, "emotion", rows, columns={"label": "mood"}, device="cpu")
    assert (result.test["accuracy"], result.utterances) == (5 / 8, {"test": 8})


def test_evaluate_model_equals_the_command(tiny_run, manifest, monkeypatch):
    monkeypatch.chdir(manifest.parent)
    expected = run_evaluate(
        tiny_run, "emotion", "csv", manifest, "labels={joy:happy}", "--device=cpu"
    )
    rows = read_rows(manifest)
    actual = evaluate_model(tiny_run, "emotion", rows, labels={"joy": "happy"})
    assert (actual.test, actual.left_out) == (expected["test"], expected["left_out"])

    rows.append({"path": "missing.wav", "speaker": "s0", "label": "Sad"})
    with pytest.raises(InputError, match=r"missing\.wav"):
        evaluate_model(tiny_run, "emotion", rows)
    assert evaluate_model(tiny_run, "emotion", rows, skip_faulty=True).skipped == 1
