import csv
import io
import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from praatio import textgrid

from mtlspeech import InputError, Recognizer
from mtlspeech.corpora.corpus import Corpus, Utterance
from mtlspeech.corpora.demo import write_vowels
from mtlspeech.inference.predictor import load_model
from tests.helpers import (
    format_overrides,
    generate_noise,
    read_json,
    read_rows,
    run_command,
    write_audio,
    write_text,
)
from tests.vowels.helpers import SAMPLE_RATE, synthesize_vowel

MODELS = ("gaussian", "psnn", "pnn")


def run_vowels(run_directory, root, **overrides):
    defaults = {"corpus": "csv", "corpus.root": root, "hydra.run.dir": run_directory}
    return run_command("vowels", *format_overrides(defaults | overrides))


def read_task_result(run_directory):
    return read_json(run_directory / "results.json")["tasks"]["vowel"]


def train_vowels(run_directory, root, **overrides):
    """Run a job that must succeed, and return its task result."""
    result = run_vowels(run_directory, root, **overrides)
    assert result.status == 0, result.err
    return read_task_result(run_directory)


def save_manifest(directory, rows):
    """Write `rows`, which may have different keys, as a manifest in `directory`."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return write_text(directory / "manifest.csv", text.getvalue())


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Seven vowels from each of five men, five women and five children."""
    root = tmp_path_factory.mktemp("vowels")
    write_vowels(root, speakers=5, repeats=1)
    return root / "vowels.csv"


@pytest.fixture
def manifest_rows(manifest):
    return [row | {"path": manifest.parent / row["path"]} for row in read_rows(manifest)]


@pytest.fixture(scope="module")
def runs(manifest, tmp_path_factory):
    """The directory of a finished run, by model name."""
    run_directories = {model: tmp_path_factory.mktemp(model) for model in MODELS}
    for model, run_directory in run_directories.items():
        train_vowels(run_directory, manifest, model=model)
    return run_directories


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mtlspeech.vowels", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "usage: mtlspeech vowels" in process.stdout
    assert "hydra" in modules
    assert "torch" not in modules


def test_default_corpus_is_synthetic_and_reported_as_such(tmp_path):
    result = run_command("vowels", f"hydra.run.dir={tmp_path}")
    assert "synthetic" in result.out.splitlines()[0]
    assert "a, e, eo, eu, i, o, u" in result.out
    assert read_json(tmp_path / "results.json")["synthetic"]
    assert min(read_task_result(tmp_path)["test"]["by_group"].values()) > 0.8
    assert (tmp_path / "positions.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("split", "filename"), [("test", "vowel.csv"), ("validation", "validation/vowel.csv")]
)
def test_accuracies_and_confusions_match_predictions(runs, model, split, filename):
    rows = read_rows(runs[model] / "predictions" / filename)
    for group, accuracy in read_task_result(runs[model])[split]["by_group"].items():
        is_correct = [row["label"] == row["predicted"] for row in rows if row["group"] == group]
        assert np.mean(is_correct) == pytest.approx(accuracy)
    confusions = {
        (row["group"], row["label"], column.removeprefix("as_")): int(count)
        for row in read_rows(runs[model] / "confusions.csv")
        for column, count in row.items()
        if row["split"] == split and column.startswith("as_") and int(count)
    }
    assert confusions == Counter((row["group"], row["label"], row["predicted"]) for row in rows)


def test_folds_are_speaker_disjoint_and_test_each_speaker_once(manifest, tmp_path):
    tested_speakers = []
    for fold in range(5):
        train_vowels(tmp_path / str(fold), manifest, fold=fold, test_on="[men,women]")
        rows = read_rows(tmp_path / str(fold) / "splits.csv")
        train_speakers = {row["speaker"] for row in rows if row["split"] == "train"}
        test_speakers = {row["speaker"] for row in rows if row["split"] == "test"}
        assert not train_speakers & test_speakers
        tested_speakers += test_speakers
    assert sorted(tested_speakers) == [f"{sex}{index:02}" for sex in "fm" for index in range(5)]


def test_model_is_independent_of_test_split(manifest, tmp_path):
    cards = []
    for group in ("women", "children"):
        train_vowels(tmp_path / group, manifest, model="psnn", train_on="[men]", test_on=group)
        cards.append(read_json(tmp_path / group / "model/model.json"))
    assert cards[0] == cards[1]  # a card includes the checksum of its weights


def test_position_speaker_selects_one_position_per_speaker(manifest, tmp_path):
    task_result = train_vowels(tmp_path, manifest, position="speaker")
    assert "one position for each speaker" in task_result["protocol"]
    rows = read_rows(tmp_path / "predictions/vowel.csv")
    assert len({(row["speaker"], row["position"]) for row in rows}) == 7


@pytest.mark.parametrize("model", MODELS)
def test_loaded_model_reproduces_test_predictions(runs, manifest, model):
    rows = read_rows(runs[model] / "predictions/vowel.csv")
    paths = [manifest.parent / row["utterance"] for row in rows]
    for row, recognition in zip(rows, Recognizer.load(runs[model]).each(paths), strict=True):
        vowel = recognition.labels["vowel"]
        assert (vowel.label, vowel.position) == (row["predicted"], int(row["position"]))
        expected = float(row[f"p_{vowel.label}"])
        assert vowel.probabilities[vowel.label] == pytest.approx(expected, abs=1e-3)


def test_predict_corpus_omits_faulty_clips(runs, manifest, tmp_path):
    model = load_model(runs["gaussian"])
    row = read_rows(runs["gaussian"] / "predictions/vowel.csv")[0]
    silence = write_audio(tmp_path / "silence.wav", np.zeros(8000))
    faulty, valid = (
        Utterance("corpus", path.stem, path, "speaker", row["label"], duration=0.5)
        for path in (silence, manifest.parent / row["utterance"])
    )
    corpus = Corpus("csv", "utterance", (faulty, valid), "manifest")
    (reference,), (probabilities,), faults = model.predict_corpus(corpus, "vowel")
    expected = [float(row[f"p_{name}"]) for name in model.card.classes]
    assert reference.utterance == valid
    assert probabilities == pytest.approx(np.array(expected), abs=1e-3)
    assert faults == {faulty.clip: f"{silence}: silent"}


def test_evaluate_reproduces_test_accuracy(runs, manifest):
    result = run_command("evaluate", runs["psnn"], "vowel", "csv", manifest, "--json")
    expected = read_task_result(runs["psnn"])["test"]["accuracy"]
    assert json.loads(result.out)["test"]["accuracy"] == pytest.approx(expected)


def test_report_compares_vowel_models(runs, tmp_path):
    result = run_command("report", *runs.values(), "--baseline=model=pnn", "--out", tmp_path)
    assert result.status == 0, result.err
    pairs = {(row["system"], row["against"]) for row in read_rows(tmp_path / "comparisons.csv")}
    assert pairs == {("gaussian", "pnn"), ("psnn", "pnn")}


def test_predict_formats_agree_on_label_span_and_position(runs, tmp_path):
    word = np.pad(synthesize_vowel(120, (310, 2220, 3050)), 3200)
    paths = (
        write_audio(tmp_path / "i.wav", word),
        write_audio(tmp_path / "noise.wav", generate_noise(1)),
    )

    def run_predict(*flags):
        result = run_command("predict", runs["gaussian"], *paths, "--out", tmp_path, *flags)
        assert result.status == 0, result.err
        return result.out

    vowel, noise = (json.loads(line)["vowel"] for line in run_predict("--format=json").splitlines())
    assert (vowel["label"], noise["label"], noise["position"]) == ("i", None, None)
    assert (vowel["start"], vowel["end"]) == pytest.approx((0.2, 0.45), abs=0.025)

    row = next(csv.DictReader(io.StringIO(run_predict("--format=csv"))))
    assert float(row["p_i"]) == vowel["probabilities"]["i"]
    assert int(row["position"]) == vowel["position"]
    assert f"(position {vowel['position']}," in run_predict("--plot")

    run_predict("--format=textgrid")
    tier = textgrid.openTextgrid(str(tmp_path / "i.TextGrid"), False).getTier("vowel")
    assert list(map(tuple, tier.entries)) == [(vowel["start"], vowel["end"], "i")]


def test_trimmed_input_skips_vowel_detection(runs):
    unvoiced = generate_noise(0.03)
    assert Recognizer.load(runs["pnn"])(unvoiced, SAMPLE_RATE).labels["vowel"].label is None
    vowel = Recognizer.load(runs["pnn"], whole=True)(unvoiced, SAMPLE_RATE).labels["vowel"]
    assert vowel.label is not None
    assert (vowel.start, vowel.end) == (0, 0.03)


def test_posteriors_and_export_reject_vowel_model(runs, tmp_path):
    with pytest.raises(InputError, match="no frames"):
        Recognizer.load(runs["gaussian"]).posteriors(generate_noise(1), SAMPLE_RATE, task="vowel")
    assert "vowel model" in run_command("export", runs["psnn"], tmp_path / "model.onnx").err


def test_recording_above_max_duration_is_rejected(runs):
    with pytest.raises(InputError, match=r"duration is 31\.0 s; the maximum for a vowel is 30 s"):
        Recognizer.load(runs["gaussian"])(generate_noise(31), SAMPLE_RATE)


def test_load_rejects_card_that_mismatches_tensors(runs, tmp_path):
    card_path = shutil.copytree(runs["psnn"] / "model", tmp_path / "model") / "model.json"
    card = read_json(card_path)
    card["design"]["block"] = 5
    write_text(card_path, json.dumps(card))
    with pytest.raises(InputError, match=r"weights\.safetensors: .*model\.json"):
        Recognizer.load(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"test_on": "[kids]"}, "no group 'kids'; the groups are children (5 speakers), men"),
        ({"train_on": "[]"}, "train_on=[]: no group is selected; the groups are children"),
        (
            {"model": "psnn", "model.block": 20},
            "model.block=20: should be less than or equal to 19",
        ),
        ({"model.block": "[]"}, "model.block=[]: should list 1 to 20 values"),
        ({"model": "pnn", "model.block": 15}, "model.block=15: model=pnn requires all 19 bands"),
        ({"fold": 5}, "fold=5: should be less than 5"),
        ({"corpus.columns.label": "v"}, "set corpus.columns.label"),
        ({"position": "word"}, "position=word: should be 'token' or 'speaker'"),
        ({"corpus": "synthetic"}, "has no root; add corpus=hillenbrand or corpus=csv"),
    ],
)
def test_invalid_config_reports_cause(manifest, tmp_path, overrides, expected):
    result = run_vowels(tmp_path, manifest, **overrides)
    assert result.status == 1
    assert expected in result.err


def test_faulty_tokens_are_all_reported_or_skipped(manifest_rows, tmp_path):
    write_audio(tmp_path / "silence.wav", np.zeros(8000))
    write_audio(tmp_path / "noise.wav", generate_noise(0.5))
    template = manifest_rows[0] | {"speaker": "x", "group": "children"}
    faulty_rows = [
        template | {"path": "silence.wav"},
        template | {"path": "noise.wav"},
        template | {"path": "noise.wav", "start": 0.7, "end": 0.9},
    ]
    manifest = save_manifest(tmp_path, manifest_rows + faulty_rows)
    result = run_vowels(tmp_path / "failed", manifest)
    assert result.status == 1
    assert "silence.wav: silent" in result.err
    assert "noise.wav: no voiced segment" in result.err
    assert "from 0.7 to 0.9 s" in result.err
    task_result = train_vowels(tmp_path / "run", manifest, skip_faulty=True)
    assert (task_result["skipped"], task_result["utterances"]["test"]) == (3, 49)


@pytest.mark.parametrize(
    ("speaker", "expected"), [("c00", "no training speaker"), ("m01", "only one training speaker")]
)
def test_class_with_too_few_training_speakers_is_rejected(
    manifest_rows, tmp_path, speaker, expected
):
    rows = [row for row in manifest_rows if row["label"] != "eu" or row["speaker"] == speaker]
    result = run_vowels(tmp_path / "run", save_manifest(tmp_path, rows))
    assert result.status == 1
    assert f"the class 'eu' has {expected}" in result.err


def test_token_without_group_is_faulty(manifest_rows, tmp_path):
    manifest_rows[0]["group"] = ""
    result = run_vowels(tmp_path / "run", save_manifest(tmp_path, manifest_rows))
    assert result.status == 1
    assert f"{manifest_rows[0]['path'].name} has no group" in result.err


def test_results_record_unused_groups_and_merged_speakers(manifest_rows, tmp_path):
    typos = {"m01": {"group": "man"}, "c02": {"speaker": "f02"}}
    rows = [row | typos.get(row["speaker"], {}) for row in manifest_rows]
    task_result = train_vowels(tmp_path / "run", save_manifest(tmp_path, rows))
    assert task_result["left_out"] == {"of the group man, on neither side": 7}
    assert "1 speaker ids are in several groups" in task_result["protocol"]


def test_split_column_selects_test_tokens(manifest_rows, tmp_path):
    rows = [row | {"split": "test"} if row["speaker"] == "m03" else row for row in manifest_rows]
    train_vowels(tmp_path / "run", save_manifest(tmp_path, rows))
    assert {row["speaker"] for row in read_rows(tmp_path / "run/predictions/vowel.csv")} == {"m03"}


def test_hillenbrand_reader_takes_spans_from_timedata(tmp_path):
    write_audio(tmp_path / "h95/kids/g02iy.wav", generate_noise(0.6))
    write_text(tmp_path / "h95/timedata.dat", "File Start End Center1\r\ng02iy  120.5 400 300\r\n")
    result = run_command("describe", "hillenbrand", tmp_path, "--csv")
    (row,) = csv.DictReader(io.StringIO(result.out))
    actual = [row[key] for key in ("speaker", "group", "label", "start", "end")]
    assert actual == ["g02", "children", "iy", "0.1205", "0.4"]


def test_blocks_generalize_from_hillenbrand_men_to_children(real_speech, tmp_path):
    root = real_speech / "hillenbrand"
    overrides = {"corpus": "hillenbrand", "train_on": "[men]", "test_on": "[children]"}
    accuracies = {
        model: train_vowels(tmp_path / model, root, model=model, **overrides)["test"]["accuracy"]
        for model in MODELS
    }
    assert accuracies["psnn"] > accuracies["pnn"] + 0.2
    assert accuracies["gaussian"] > 0.86
