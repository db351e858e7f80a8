"""Run identity: training versions, keys that older runs lack, and ineffective settings."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback
from safetensors.numpy import load_file

from mtlspeech import InputError, train_model
from mtlspeech.cli.compose import read_config
from mtlspeech.cli.mapping import build_job
from mtlspeech.reporting.sections import Report
from mtlspeech.runs.directory import find_runs
from mtlspeech.runs.identity import TRAINING_VERSION, Identity
from tests.helpers import read_json, run_train, train_successfully, write_text

DIGEST_OF_2CB323F = "b0ab839040eb70b7bf41"
ROOTS = {"phoneme.root": "a", "emotion.root": "b"}
SMALL_SCRATCH = {
    "experiment": "scratch",
    "trainer.precision": 32,
    "net.channels": "[4]",
    "phoneme.chunk_ms": 160,
    "emotion.chunk_ms": 160,
}


class InterruptSecondEpoch(Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            raise InterruptedError


def build_identity(overrides):
    job = build_job(ROOTS | overrides, Path(), [])
    return Identity.from_config(read_config(job.config, job.overrides)[1], {})


def convert_to_source_digest(run_directory, digest=DIGEST_OF_2CB323F):
    """Rewrite a run's identity and config as they were stored before training versions."""
    identity = read_json(run_directory / "identity.json")
    config = yaml.safe_load((run_directory / "config.yaml").read_bytes())
    del identity["training_version"], identity["settings"]["accumulate_batches"]
    del config["accumulate_batches"], config["cuda_graphs"]
    for task in config["tasks"]:
        del identity["settings"][f"{task}.type"], config[task]["type"]
    write_text(run_directory / "identity.json", json.dumps(identity | {"source": digest}))
    write_text(run_directory / "config.yaml", yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("overrides", "expected", "tolerance"),
    [
        ({}, [-5.805, 3.5993, -5.4261], 0.05),
        # Muon amplifies the rounding of another instruction set to about 0.1.
        (SMALL_SCRATCH, [-19.7018, -59.2355, -22.4016], 0.4),
    ],
    ids=["dense", "conv"],
)
def test_weights_change_only_with_the_training_version(
    tiny, tmp_path, overrides, expected, tolerance
):
    """`expected` holds random projections of the weights that commit 2cb323f trains."""
    steps = {"min_epoch_batches": 6, "trainer.max_epochs": 1, "trainer.limit_train_batches": 6}
    train_successfully(tmp_path, tiny | steps | overrides)
    tensors = sorted(load_file(tmp_path / "model/weights.safetensors").items())
    weights = np.concatenate([array.ravel() for _, array in tensors if array.dtype == np.float32])
    projections = np.random.RandomState(0).normal(size=(3, len(weights))) @ weights
    assert (TRAINING_VERSION, list(projections)) == (1, pytest.approx(expected, abs=tolerance))


def test_keys_added_since_a_stored_run_do_not_change_its_identity():
    """If this fails for a new key, add its default to `ADDED_KEY_DEFAULTS`."""
    path = Path(__file__).parent / "stored/sweep-format-1/run/identity.json"
    stored = Identity.model_validate(read_json(path))
    overrides = {"tasks": ["emotion"], "net.hidden": [8], "trainer.max_epochs": 2}
    assert build_identity(overrides).list_changes(stored) == []
    assert build_identity(overrides | {"accumulate_batches": 2, "patience": None}).list_changes(
        stored
    ) == ["accumulate_batches was 1 and is now 2", "patience was 10 and is now None"]


def test_sweep_of_the_release_is_extended_and_reported_as_one_system(tiny, tmp_path):
    assert run_train(tmp_path, tiny | {"seed": "0"}, "-m").status == 0
    (first_run,) = (path.parent for path in tmp_path.glob("*/results.json"))
    convert_to_source_digest(first_run)
    result = run_train(tmp_path, tiny | {"seed": "0,1"}, "-m")
    assert (result.status, result.out.count("is already finished")) == (0, 1)
    (system,) = Report.from_directories([tmp_path]).systems
    assert [(run.results.seed, run.is_current_version) for run in system.runs] == [
        (0, True),
        (1, True),
    ]


def test_finished_run_of_another_version_is_skipped_and_reported_apart(tiny, tmp_path):
    train_successfully(tmp_path / "a", tiny)
    convert_to_source_digest(shutil.copytree(tmp_path / "a", tmp_path / "b"), "f" * 20)
    assert "is already finished" in run_train(tmp_path / "b", tiny).out
    runs, _ = find_runs([tmp_path])
    assert [run.is_current_version for run in runs] == [True, False]
    assert len(Report.from_directories([tmp_path]).systems) == 2
    with patch("mtlspeech.runs.identity.TRAINING_VERSION", TRAINING_VERSION + 1):
        assert "is already finished" in run_train(tmp_path / "a", tiny).out
        assert not find_runs([tmp_path / "a"])[0][0].is_current_version


def test_stopped_run_of_another_version_is_refused_until_its_checkpoints_are_deleted(
    tiny, tmp_path
):
    with pytest.raises(InterruptedError):
        train_model(tiny, tmp_path, callbacks=[InterruptSecondEpoch()])
    with (
        patch("mtlspeech.runs.identity.TRAINING_VERSION", TRAINING_VERSION + 1),
        pytest.raises(InputError, match=f"training_version was {TRAINING_VERSION} and is now"),
    ):
        train_model(tiny, tmp_path)
    convert_to_source_digest(tmp_path)
    result = run_train(tmp_path, tiny)
    assert (result.status, "another version of mtlspeech" in result.err) == (1, True)
    assert f"delete {tmp_path / 'checkpoints'}" in result.err
    shutil.rmtree(tmp_path / "checkpoints")
    assert train_successfully(tmp_path, tiny)["tasks"]["emotion"]["epochs"] == 2


CUSTOM_TRUNK = {"net._target_": "torch.nn.GRU"}
CUSTOM_LOSS = {"emotion.loss._target_": "torch.nn.CrossEntropyLoss"}


@pytest.mark.parametrize(
    ("change", "ineffective_with", "effective_with"),
    [
        ({"net.channels": [4]}, {}, {"net": "conv"}),
        ({"net.channels": [4]}, {"net": "conv", "feat": "mfcc"}, {"net": "conv"}),
        ({"emotion.chunk_ms": 400}, {}, {"net": "conv"}),
        ({"net.head_width": 5}, {}, {"net.head_layers": 1}),
        ({"net.hidden": [5]}, CUSTOM_TRUNK, CUSTOM_TRUNK | {"net.head_layers": 1}),
        ({"emotion.class_weights": "balanced"}, CUSTOM_LOSS, {}),
        ({"label_smoothing": 0.1}, CUSTOM_LOSS | {"tasks": ["emotion"]}, CUSTOM_LOSS),
        ({"net.context": 2}, CUSTOM_TRUNK, {}),
        ({"augment.share": 0.1}, {"net": "conv"}, {"net": "conv", "augment.noise_db": 0}),
    ],
)
def test_a_key_counts_only_where_it_has_an_effect(change, ineffective_with, effective_with):
    def count_changes(overrides):
        return len(build_identity(overrides | change).list_changes(build_identity(overrides)))

    assert (count_changes(ineffective_with), count_changes(effective_with)) == (0, 1)


def test_ineffective_settings_warn_and_do_not_make_runs_differ(tiny, tmp_path):
    ineffective = {"net.channels": "[4]", "net.head_width": 5, "phoneme.chunk_ms": 300}
    ignored = {"logger": "csv", "cuda_graphs": "auto"}
    assert "warning" not in run_train(tmp_path, tiny | {"seed": "0"}, "-m").err
    result = run_train(tmp_path, tiny | ineffective | ignored | {"seed": "0,1"}, "-m")
    assert [line for line in result.err.splitlines() if line.startswith("warning")] == [
        "warning: net.channels=[4]: has no effect with a dense network",
        "warning: phoneme.chunk_ms=300: has no effect with a dense network",
        "warning: net.head_width=5: has no effect with net.head_layers=0",
    ]
    assert result.out.count("is already finished") == 1
    (system,) = Report.from_directories([tmp_path]).systems
    assert len(system.runs) == 2


def test_a_key_that_affects_only_one_system_is_in_no_name(tiny, tmp_path):
    overrides = {"net": "sprop3,conv", "phoneme.chunk_ms": 160, "emotion.chunk_ms": 320}
    assert run_train(tmp_path, tiny | overrides | {"trainer.max_epochs": 1}, "-m").status == 0
    systems = Report.from_directories([tmp_path]).systems
    assert sorted(system.name for system in systems) == ["conv", "sprop3"]
