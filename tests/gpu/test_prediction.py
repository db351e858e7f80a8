import json

import numpy as np
import pytest

from mtlspeech import Recognizer, train_model
from tests.features.helpers import generate_clip, write_encoder
from tests.helpers import read_json, read_rows, run_command

SIZES = {"phoneme.batch_size": 400, "emotion.batch_size": 256, "min_epoch_batches": 30}


@pytest.fixture(scope="module", params=["paper", "scratch", "pretrained"])
def run(request, tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    config = tiny | SIZES | {"trainer.accelerator": "cuda"}
    if request.param != "paper":
        config["experiment"] = request.param
    if request.param == "pretrained":
        config["feat.model"] = write_encoder("whisper", tmp_path_factory.mktemp("encoder"))
    train_model(config, directory)
    return directory


def test_gpu_predictions_equal_cpu_predictions(run, tiny_iemocap):
    clips = [generate_clip(length, seed) for seed, length in enumerate([300, 70_000, 1_700_000])]
    items = [{"array": clip, "sampling_rate": 16_000} for clip in clips]
    items += sorted(tiny_iemocap.glob("Session1/**/*.wav"))
    cpu, gpu = Recognizer.load(run, device="cpu"), Recognizer.load(run)
    assert gpu.predictor.device.type == "cuda"
    equal_count = 0
    for actual, expected in zip(gpu.each(items), cpu.each(items), strict=True):
        probabilities = expected.labels["emotion"].probabilities
        assert actual.labels["emotion"].probabilities == pytest.approx(probabilities, abs=1e-3)
        equal_count += actual.segments == expected.segments
    assert equal_count >= len(items) - 1  # rounding can move a boundary of the long clip
    for method in ("posteriors", "embeddings"):
        actual, expected = (getattr(r, method)(items[1], task="phoneme") for r in (gpu, cpu))
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_cpu_gives_the_probabilities_that_a_gpu_stored(run, tiny_iemocap):
    assert read_json(run / "results.json")["machine"]["device"].startswith("cuda")
    recognizer = Recognizer.load(run, device="cpu")
    for row in read_rows(run / "predictions/emotion.csv"):
        (path,) = tiny_iemocap.rglob(f"{row['utterance']}.wav")
        actual = recognizer(path).labels["emotion"].probabilities
        assert actual == pytest.approx({c: float(row[f"p_{c}"]) for c in actual}, abs=2e-3)


def test_evaluation_does_not_depend_on_the_device(run, tiny_timit):
    arguments = "evaluate", run, "phoneme", "timit", tiny_timit, "--json", "--device"
    cpu, gpu = (json.loads(run_command(*arguments, device).out) for device in ("cpu", "cuda"))
    assert gpu["test"] == pytest.approx(cpu["test"], abs=2e-3)
