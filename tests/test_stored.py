"""Files in each released format can still be read.

The repository has no weights or audio, so both are generated: `tensors.json` has the format's
tensor names, dtypes and shapes. The stream of a `RandomState` is the same in every numpy version.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from mtlspeech import Recognizer
from mtlspeech.runs.results import Results
from tests.helpers import read_json, read_rows, run_command, write_text
from tests.vowels.helpers import synthesize_vowel

STORED = Path(__file__).parent / "stored"
RUNS = sorted(STORED.glob("format-*"))
VOWEL_RUNS = sorted(STORED.glob("vowels-format-*"))


def write_model(run, directory):
    generator = np.random.RandomState(0)
    tensors = {
        name: (
            generator.normal(0, 0.45, shape)
            if dtype == "float32"
            else generator.randint(1, 9, shape)
        ).astype(dtype)
        for name, (dtype, shape) in read_json(run / "tensors.json").items()
    }
    tensors |= {
        name: abs(values) + 0.6 for name, values in tensors.items() if name.endswith("running_var")
    }
    tensors["0.branches.0.output.weight"] *= 30  # so that the phones change
    durations = tensors["decoder.phoneme.durations"]
    tensors["decoder.phoneme.frames"] += durations @ np.arange(1, durations.shape[1] + 1)
    return write_with_checksum(run, tensors, directory)


def write_vowel_model(run, directory):
    generator, labels = np.random.RandomState(0), np.arange(70) % 7
    if read_json(run / "model/model.json")["design"]["name"] == "gaussian":
        blocks = generator.normal(0, 0.5, (7, 10, 57))
        tensors = {
            "tokens": np.full(7, 10.0),
            "sums": blocks.sum(1),
            "products": blocks.mT @ blocks,
        }
    else:
        blocks = generator.normal(0, 0.3, (70, 3, 51)).astype(np.float32)
        tensors = {
            "reinforced": blocks[:, :1].copy(),
            "rejected": blocks[:, 1:].copy(),
            "labels": labels,
        }
    return write_with_checksum(run, tensors | {"recordings": np.arange(3)}, directory)


def write_with_checksum(run, tensors, directory):
    (directory / "weights.safetensors").write_bytes(content := save(tensors))
    checksum = {"weights_sha256": hashlib.sha256(content).hexdigest()}
    write_text(directory / "model.json", json.dumps(read_json(run / "model/model.json") | checksum))
    return directory


def generate_chirp():
    time = np.arange(32_000) / 16_000
    noise = np.random.RandomState(1).normal(0, 0.003, len(time))
    return 0.3 * np.sin(7 * time) ** 4 * np.sin(5000 * time**2) + noise


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_stored_model_reproduces_its_prediction(run, tmp_path, request):
    if run.name.endswith("whisper"):
        request.getfixturevalue("whisper")
    expected = read_json(run / "prediction.json")
    recognizer = Recognizer.load(write_model(run, tmp_path), trust_code="custom" in run.name)
    actual = recognizer(generate_chirp(), 16_000)
    assert [s._asdict() for s in actual.segments["phoneme"]] == expected["phoneme"]["segments"]
    assert actual.labels["emotion"].probabilities == pytest.approx(
        expected["emotion"]["probabilities"], abs=1e-4
    )


@pytest.mark.parametrize("run", VOWEL_RUNS, ids=lambda run: run.name)
def test_stored_vowel_model_reproduces_its_prediction(run, tmp_path):
    expected = read_json(run / "prediction.json")
    recognizer = Recognizer.load(write_vowel_model(run, tmp_path))
    audio = synthesize_vowel(210, (600, 1500, 2900)) + 0.01 * generate_chirp()[:4000]
    actual = recognizer(audio, 16_000).labels["vowel"]
    assert actual.position == expected["position"]
    assert actual.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)


@pytest.mark.parametrize("run", RUNS + VOWEL_RUNS, ids=lambda run: run.name)
def test_stored_results_are_read_without_loss(run):
    stored = read_json(run / "results.json")
    assert Results.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored


def test_stored_sweep_is_reported(tmp_path):
    assert run_command("report", STORED / "sweep-format-1", "--out", tmp_path).status == 0
    scores = {
        (r["task"], r["score"]): float(r["value"]) for r in read_rows(tmp_path / "scores.csv")
    }
    (results,) = STORED.glob("sweep-format-1/*/results.json")
    stored = read_json(results)["tasks"]["emotion"]["test"]
    assert scores["emotion", "accuracy"] == pytest.approx(stored["accuracy"])
    assert (tmp_path / "curves.svg").exists()
