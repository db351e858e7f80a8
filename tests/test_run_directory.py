"""The files of a finished run, checked against independent implementations."""

import shutil
from collections import defaultdict

import numpy as np
import pytest
import soundfile
import torch
import yaml
from safetensors.numpy import load_file
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from mtlspeech.corpora.readers.timit import FOLDING
from mtlspeech.features.frames import Resolution
from mtlspeech.features.spectral import SpectralFrontend
from tests.helpers import read_json, read_rows, train_successfully, write_audio


@pytest.fixture(scope="module", params=["wsprop4", "sref3"])
def run_directory(request, tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_successfully(
        directory, tiny | {"net": request.param, "feat": "mfcc", "fold": 2, "seed": 7}
    )
    return directory


def compute_emotion_features(card, root, utterance):
    frontend = SpectralFrontend(**card["feature"])
    extract = frontend.build_extractor([Resolution(**card["resolution"])])
    samples, _ = soundfile.read(next(root.rglob(f"{utterance}.wav")), dtype="float32")
    return extract([torch.from_numpy(samples)])[0][0].numpy().astype(np.float64)


def compute_edit_distance(reference, hypothesis):
    costs = list(range(len(hypothesis) + 1))
    for row, expected in enumerate(reference, start=1):
        previous_costs, costs = costs, [row]
        for column, actual in enumerate(hypothesis):
            substitution = previous_costs[column] + (expected != actual)
            costs.append(min(substitution, previous_costs[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def test_results_and_config_hold_the_settings(run_directory):
    results = read_json(run_directory / "results.json")
    expected = {"feat": "mfcc", "dropout": 0.5, "seed": 7, "fold": 2}
    assert results | expected | {"format": 1, "synthetic": True} == results
    assert results["shared"] == (results["net"] == "wsprop4")
    assert (
        results["tasks"]["emotion"]["protocol"]
        == "synthetic speech; partial copy; by session, fold 2 of 5"
    )
    config = yaml.safe_load((run_directory / "config.yaml").read_text(encoding="utf-8"))
    assert (config["seed"], config["net"]["hidden"]) == (7, [24, 16, 16])
    assert "epoch 2: " in (run_directory / "train.log").read_text(encoding="utf-8")


def test_every_test_score_can_be_recomputed_from_the_predictions(run_directory):
    def get_label_columns(rows):
        return [row["label"] for row in rows], [row["predicted"] for row in rows]

    phones, emotions = (
        read_rows(run_directory / f"predictions/{t}.csv") for t in ("phoneme", "emotion")
    )
    speech = [row for row in phones if row["label"] != "sil"]
    transcripts = read_rows(run_directory / "predictions/phoneme.transcripts.csv")

    def compute_error_rate(column):
        errors = sum(
            compute_edit_distance(row["reference"].split(), row[column].split())
            for row in transcripts
        )
        return errors / sum(len(row["reference"].split()) for row in transcripts)

    bins = defaultdict(float)
    for row in emotions:
        confidence = float(row[f"p_{row['predicted']}"])
        bins[int(10 * confidence)] += confidence - (row["label"] == row["predicted"])
    tasks = read_json(run_directory / "results.json")["tasks"]
    assert tasks["phoneme"]["per_convention"].startswith("Kaldi")
    assert tasks["phoneme"]["test"] == pytest.approx(
        {
            "accuracy": accuracy_score(*get_label_columns(phones)),
            "accuracy_without_silence": accuracy_score(*get_label_columns(speech)),
            "per": compute_error_rate("decoded"),
            "per_without_decoding": compute_error_rate("merged"),
        }
    )
    assert tasks["emotion"]["test"] == pytest.approx(
        {
            "accuracy": accuracy_score(*get_label_columns(emotions)),
            "unweighted_accuracy": balanced_accuracy_score(*get_label_columns(emotions)),
            "calibration_error": sum(map(abs, bins.values())) / len(emotions),
        },
        abs=1e-5,
    )
    test_utterances = {
        row["utterance"]
        for row in read_rows(run_directory / "splits.csv")
        if row["split"] == "test"
    }
    assert {row["utterance"] for row in phones + emotions} == test_utterances


def test_reference_transcript_has_the_label_files_folded_phones(run_directory, tiny_timit):
    row = read_rows(run_directory / "predictions/phoneme.transcripts.csv")[0]
    speaker, sentence = row["utterance"].upper().split("_")
    lines = next(tiny_timit.rglob(f"{speaker}/{sentence}.PHN")).read_text("utf-8").splitlines()
    assert row["reference"].split() == [FOLDING[line.split()[2]] for line in lines]


def test_the_model_directory_suffices_to_reproduce_the_predictions(run_directory, tiny_iemocap):
    model = read_json(run_directory / "model/model.json")
    weights = load_file(run_directory / "model/weights.safetensors")
    card, network = model["tasks"]["emotion"], len(model["networks"]) - 1
    network_card = model["networks"][network]
    branch = f"{network}.branches.{network_card['tasks'].index('emotion')}"
    hidden = [f"{network}.trunk.{n}" for n in range(len(network_card["hidden"]))]
    hidden += [f"{branch}.hidden.{n}" for n in range(len(network_card["head_hidden"]))]

    def apply_layer(name, activations):
        return activations @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    for row in read_rows(run_directory / "predictions/emotion.csv"):
        activations = compute_emotion_features(card, tiny_iemocap, row["utterance"])
        activations = (activations - card["normalisation"]["mean"]) / card["normalisation"][
            "deviation"
        ]
        for name in hidden:
            activations = np.maximum(apply_layer(name, activations), 0)
        exponentials = np.exp(apply_layer(f"{branch}.output", activations))
        expected = (exponentials / exponentials.sum(axis=1, keepdims=True)).mean(axis=0)
        expected **= 1 / card["temperature"]
        expected /= expected.sum()
        stored = [float(row[f"p_{name}"]) for name in card["classes"]]
        np.testing.assert_allclose(stored, expected, atol=1e-4)
    assert str(tiny_iemocap.parent) not in (run_directory / "model/model.json").read_text(
        encoding="utf-8"
    )


def test_normalization_and_speaker_lists_come_from_the_training_split(run_directory, tiny_iemocap):
    card = read_json(run_directory / "model/model.json")["tasks"]["emotion"]
    rows = read_rows(run_directory / "splits.csv")
    rows = [row for row in rows if (row["task"], row["split"]) == ("emotion", "train")]
    frames = np.concatenate(
        [compute_emotion_features(card, tiny_iemocap, row["utterance"]) for row in rows]
    )
    np.testing.assert_allclose(card["normalisation"]["mean"], frames.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(card["normalisation"]["deviation"], frames.std(axis=0), atol=1e-4)
    assert card["corpora"][0]["train_speakers"] == sorted({row["speaker"] for row in rows})


def test_the_test_audio_has_no_effect_on_the_model(tiny, tiny_iemocap, tmp_path):
    modified_root = shutil.copytree(tiny_iemocap, tmp_path / "modified_root")
    for path in (modified_root / "Session1").rglob("*.wav"):
        write_audio(path)
    train_successfully(tmp_path / "a", tiny)
    train_successfully(tmp_path / "b", tiny | {"emotion.root": modified_root})
    for name in ("model/model.json", "model/weights.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_tensorboard_has_curves_by_epoch_confusions_and_hparams(run_directory):
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    tasks = read_json(run_directory / "results.json")["tasks"]
    for name, task in tasks.items():
        for curve in ("train_loss", "train_frame_accuracy", "validation_loss"):
            assert [point.step for point in events.Scalars(f"{name}/{curve}")] == [1, 2]
        best = events.Scalars(f"{name}/validation_accuracy")[task["best_epoch"] - 1]
        assert best.value == pytest.approx(task["validation"]["accuracy"])
        assert f"{name}/confusion" in events.Tags()["images"]

    content = events.PluginTagToContent("hparams")
    session = metadata.parse_session_start_info_plugin_data(
        content[metadata.SESSION_START_INFO_TAG]
    )
    assert session.hparams["feat"].string_value == "mfcc"
    assert sorted(session.hparams)[:5] == ["dropout", "feat", "fold", "net", "seed"]
    assert session.hparams["with/phoneme/batch_size"].number_value == 64
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    scalars = {info.name.tag: events.Scalars(info.name.tag) for info in experiment.metric_infos}
    assert scalars["test/emotion_unweighted_accuracy"][0].value == pytest.approx(
        tasks["emotion"]["test"]["unweighted_accuracy"]
    )
