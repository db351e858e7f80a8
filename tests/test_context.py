"""`net.context`, through every command."""

import numpy as np
import onnxruntime
import pytest

from mtlspeech import Recognizer
from mtlspeech.corpora.audio import read_audio
from tests.helpers import (
    generate_noise,
    read_json,
    read_rows,
    run_command,
    run_train,
    train_successfully,
)


@pytest.fixture(scope="module")
def context_run(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("context")
    train_successfully(directory, tiny | {"net.context": 3, "learning_rate": 0.01, "dropout": 0})
    return directory


def test_predictions_equal_the_stored_test_predictions(context_run, tiny_iemocap):
    rows = read_rows(context_run / "predictions/emotion.csv")
    paths = [next(tiny_iemocap.rglob(f"{row['utterance']}.wav")) for row in rows]
    recognitions = Recognizer.load(context_run).each(paths)
    probabilities = [r.labels["emotion"].probabilities["sad"] for r in recognitions]
    assert probabilities == pytest.approx([float(row["p_sad"]) for row in rows], abs=1e-4)


@pytest.mark.parametrize("task", ["phoneme", "emotion"])
@pytest.mark.parametrize("seconds", [0.01, 3.3])
def test_chunk_boundaries_change_no_posterior(context_run, monkeypatch, task, seconds):
    expected = Recognizer.load(context_run).posteriors(generate_noise(seconds), 16_000, task=task)
    monkeypatch.setattr("mtlspeech.features.extraction.CHUNK_SECONDS", 0.5)
    chunked = Recognizer.load(context_run).posteriors(generate_noise(seconds), 16_000, task=task)
    np.testing.assert_allclose(chunked, expected, atol=1e-4)


def test_exported_graph_splices_the_context(context_run, tiny_iemocap, tmp_path):
    assert run_command("export", context_run, tmp_path / "model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for samples in (read_audio(next(tiny_iemocap.rglob("*.wav"))), generate_noise(0.01)):
        (posteriors,) = session.run(["phoneme"], {"waveform": samples})
        expected = Recognizer.load(context_run).posteriors(samples, 16_000, task="phoneme")
        np.testing.assert_allclose(posteriors, expected, atol=2e-3)


def test_warm_start_inherits_the_context_and_rejects_a_different_one(context_run, tiny, tmp_path):
    train_successfully(tmp_path / "same", tiny | {"init": context_run})
    assert read_json(tmp_path / "same/model/model.json")["context"] == 3
    assert (
        "need net.context=3"
        in run_train(tmp_path, tiny | {"init": context_run, "net.context": 1}).err
    )
