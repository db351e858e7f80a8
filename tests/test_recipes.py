"""`scratch` and `pretrained` at a tiny size, through every command."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from lightning.pytorch import Callback

from mtlspeech import Recognizer, train_model
from mtlspeech.corpora.audio import read_audio
from mtlspeech.reporting.sections import Report
from tests.helpers import (
    read_json,
    read_rows,
    read_run_files,
    run_command,
    run_train,
    train_successfully,
)
from tests.test_resume import stop_at_checkpoint

SMALL = {"phoneme.chunk_ms": 160, "emotion.chunk_ms": 320, "emotion.batch_size": 64}
SMALL |= {"min_epoch_batches": 15, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def scratch(tiny):
    return tiny | SMALL | {"experiment": "scratch", "net.channels": "[4,8]"}


@pytest.fixture(scope="module", params=["scratch", "whisper", "wav2vec2"])
def recipe(request, tiny, scratch, tmp_path_factory):
    """A recipe's overrides, and its finished run."""
    overrides = scratch
    if request.param != "scratch":
        encoder = {"feat": request.param, "feat.model": request.getfixturevalue(request.param)}
        overrides = tiny | SMALL | {"experiment": "pretrained", "feat.layers": "[1,2]"} | encoder
    train_successfully(run := tmp_path_factory.mktemp(request.param), overrides)
    return overrides, run


@pytest.fixture(scope="module")
def speech(tiny_iemocap):
    return np.concatenate([read_audio(path) for path in sorted(tiny_iemocap.rglob("*.wav"))])


def test_predict_and_evaluate_reproduce_the_test_results(recipe, tiny_iemocap, tmp_path):
    _, run = recipe
    moved = shutil.copytree(run / "model", tmp_path / "model")
    rows = read_rows(run / "predictions/emotion.csv")
    paths = [next(tiny_iemocap.rglob(f"{row['utterance']}.wav")) for row in rows]
    recognitions = Recognizer.load(moved).each(paths)
    probabilities = [r.labels["emotion"].probabilities["sad"] for r in recognitions]
    expected = [float(row["p_sad"]) for row in rows]
    assert probabilities == pytest.approx(expected, abs=np.ptp(probabilities) / 20)

    evaluated = json.loads(
        run_command("evaluate", moved, "emotion", "iemocap", tiny_iemocap, "--json").out
    )
    tested = read_json(run / "results.json")["tasks"]["emotion"]
    assert evaluated["test"]["accuracy"] == pytest.approx(tested["test"]["accuracy"])


@pytest.mark.parametrize("gain", [0.1, 10])
def test_gain_changes_no_posterior(recipe, speech, gain):
    recognizer, audio = Recognizer.load(recipe[1]), speech[:40_000] / 10
    for task in recognizer.classes:
        actual, expected = (recognizer.posteriors(g * audio, 16_000, task=task) for g in (gain, 1))
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_exported_graph_accepts_any_length(recipe, speech, tmp_path):
    _, run = recipe
    assert run_command("export", run, tmp_path / "model.onnx").status == 0
    session, recognizer = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        Recognizer.load(run),
    )
    for audio in (speech[3000:3001], speech[3000:3900], speech[:30_000], speech[:150_000]):
        phones, emotion = session.run(["phoneme", "emotion"], {"waveform": audio})
        expected = recognizer.posteriors(audio, 16_000, task="phoneme")
        np.testing.assert_allclose(phones, expected, atol=5e-3)
    label = recognizer(audio, 16_000).labels["emotion"]
    np.testing.assert_allclose(emotion, list(label.probabilities.values()), atol=2e-3)


def test_resumed_run_equals_an_uninterrupted_one(recipe, tmp_path):
    overrides, run = recipe
    with stop_at_checkpoint(3):
        assert run_train(tmp_path, overrides).status == 130
    assert "(resuming)" in run_train(tmp_path, overrides).out
    assert read_run_files(tmp_path) == read_run_files(run)


def test_model_card_contains_no_path(recipe, tmp_path_factory):
    card = (recipe[1] / "model/model.json").read_text("utf-8")
    assert str(tmp_path_factory.getbasetemp()) not in card


def test_sweep_compares_a_shared_network_with_its_separate_counterpart(scratch, tiny_run, tmp_path):
    result = run_train(
        tmp_path, scratch | {"net.shared": "true,false", "min_epoch_batches": 2}, "-m"
    )
    assert result.status == 0, result.err
    assert "net.shared=false" in result.out
    assert "sharing" in result.out
    names = [system.name for system in Report.from_directories([tmp_path, tiny_run]).systems]
    assert sorted(names)[1:] == ["scratch conv net.shared=true", "wsprop3 net.shared=true"]


class RunCopier(Callback):
    """Copies the run directory as a kill in the second epoch would leave it."""

    def __init__(self, source, destination):
        self.source, self.destination = source, destination

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and trainer.is_global_zero:
            shutil.copytree(self.source, self.destination)


def test_ddp_synchronizes_batch_statistics_and_resumes_exactly(scratch, tiny_iemocap, tmp_path):
    config = scratch | {"trainer.devices": 2, "min_epoch_batches": 4, "net.channels": [4, 8]}
    run, copy = tmp_path / "run", tmp_path / "copy"
    train_model(config, run, callbacks=[RunCopier(run, copy)])
    row = read_rows(run / "predictions/emotion.csv")[0]
    recognition = Recognizer.load(run)(next(tiny_iemocap.rglob(f"{row['utterance']}.wav")))
    probability = recognition.labels["emotion"].probabilities["sad"]
    assert probability == pytest.approx(float(row["p_sad"]), abs=1e-3)

    assert len(list(copy.rglob("*-last.ckpt"))) == 1
    train_model(config, copy)
    assert read_run_files(copy) == read_run_files(run)


def test_warm_start_requires_the_same_network(recipe, tiny, tmp_path):
    overrides, run = recipe
    warm_start = {"init": run, "min_epoch_batches": 1}
    overrides = {key: value for key, value in overrides.items() if not key.startswith("feat.")}
    assert train_successfully(tmp_path / "same", overrides | warm_start)["init"]["heads_kept"] == [
        "phoneme",
        "emotion",
    ]
    assert (
        "net=conv\nhint: if it came from experiment="
        in run_train(tmp_path / "other", tiny | warm_start).err
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"net": "wsprop3"}, "needs net=conv; or add augment.speed=0 augment.reorder=0"),
        ({"feat": "mfcc"}, "needs feat=mspec; or add augment.warp=0"),
        ({"net.context": 2}, "net.context=2: needs a dense network"),
    ],
)
def test_incompatible_keys_are_reported(scratch, tmp_path, changes, message):
    assert message in run_train(tmp_path, scratch | changes).err


def test_scratch_learns_real_speech(real_speech, tmp_path):
    corpora = {"phoneme.root": real_speech / "timit-sample", "emotion": "emodb"}
    sizes = {"trainer.max_epochs": 1, "min_epoch_batches": 80, "net.hidden": "[64,64]"}
    sizes |= {"phoneme.batch_size": 800, "emotion.batch_size": 512}
    overrides = corpora | sizes | {"emotion.root": real_speech / "emodb", "experiment": "scratch"}
    tasks = train_successfully(tmp_path, overrides)["tasks"]
    assert tasks["phoneme"]["test"]["accuracy"] > 0.4
    assert tasks["emotion"]["test"]["unweighted_accuracy"] > 0.4
