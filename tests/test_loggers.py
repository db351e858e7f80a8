"""Loggers beside TensorBoard. wandb runs offline, and MLflow uses a local database."""

import json
import os
from unittest.mock import Mock, patch

import pytest
import yaml

from tests.helpers import read_json, read_rows, run_train, train_successfully, write_text

SEPARATE = {"net": "sref3"}  # two fits share the job's loggers


@pytest.fixture(autouse=True)
def _disable_network_access(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "wandb"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def read_expected_points(run_directory):
    """Return each task's validation curve and test accuracy, as `{name: {step: value}}`."""
    points = {}
    for row in read_rows(run_directory / "curves.csv"):
        if row["curve"].endswith("validation_loss"):
            points.setdefault(row["curve"], {})[int(row["epoch"])] = float(row["value"])
    for name, task in read_json(run_directory / "results.json")["tasks"].items():
        points[f"test/{name}_accuracy"] = {0: task["test"]["accuracy"]}
    assert len(points) == 4
    return points


def train_two_seeds(sweep_directory, overrides):
    result = run_train(sweep_directory, overrides | SEPARATE | {"seed": "0,1"}, "-m")
    assert result.status == 0, result.err
    first, second = sorted(path.parent for path in sweep_directory.glob("*/results.json"))
    return first, second


def test_csv_logger_receives_curves_scores_and_hyperparameters(tiny, tmp_path):
    train_successfully(tmp_path, tiny | SEPARATE | {"logger": "csv"})
    rows = read_rows(tmp_path / "csv/version_0/metrics.csv")
    for name, expected in read_expected_points(tmp_path).items():
        actual = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert actual == pytest.approx(expected)
    hyperparameters = yaml.safe_load((tmp_path / "csv/version_0/hparams.yaml").read_bytes())
    assert hyperparameters["with"]["phoneme"]["batch_size"] == 64
    assert list(tmp_path.glob("tensorboard/events.*"))


def test_each_job_has_a_separate_mlflow_run(tiny, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    run_directories = train_two_seeds(tmp_path / "sweep", tiny | {"logger": "[csv,mlflow]"})
    assert "MLFLOW_TRACKING_URI" not in os.environ
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]
    for seed, directory in enumerate(run_directories):
        assert (directory / "csv/version_0/metrics.csv").exists()
        client = mlflow.MlflowClient(f"sqlite:///{directory / 'mlflow.db'}")
        (run,) = client.search_runs([client.get_experiment_by_name("mtlspeech").experiment_id])
        assert (run.info.run_name, run.info.status) == (directory.name, "FINISHED")
        assert run.data.params["seed"] == str(seed)
        for name, expected in read_expected_points(directory).items():
            history = client.get_metric_history(run.info.run_id, name)
            assert {point.step: point.value for point in history} == pytest.approx(expected)


def test_each_job_has_a_separate_wandb_run(tiny, tmp_path):
    wandb = pytest.importorskip("wandb")
    runs, init = [], wandb.init

    def record_run(**arguments):
        runs.append(run := init(**arguments))
        run.log, run.finish = Mock(wraps=run.log), Mock(wraps=run.finish)
        return run

    with patch.object(wandb, "init", record_run):
        run_directories = train_two_seeds(tmp_path, tiny | {"logger": "wandb"})
    wandb.teardown()
    assert wandb.run is None
    for seed, (run, directory) in enumerate(zip(runs, run_directories, strict=True)):
        assert len(list(directory.glob("wandb/offline-run-*/*.wandb"))) == 1
        assert (run.name, run.config["seed"], run.finish.call_count) == (directory.name, seed, 1)
        rows = [call.args[0] for call in run.log.call_args_list]
        for name, expected in read_expected_points(directory).items():
            actual = {row["trainer/global_step"]: row[name] for row in rows if name in row}
            assert actual == pytest.approx(expected)


def test_custom_logger_from_a_config_file_or_a_target(tiny, tmp_path):
    spec = {"_target_": "lightning.pytorch.loggers.CSVLogger", "args": {"version": "a"}}
    write_text(tmp_path / "my/logger/first.yaml", json.dumps({"first": spec}))
    overrides = tiny | {"logger": "first", "logger.second._target_": spec["_target_"]}
    result = run_train(tmp_path / "run", overrides, "--config-dir", tmp_path / "my")
    assert result.status == 0, result.err
    first = read_rows(tmp_path / "run/first/a/metrics.csv")
    assert first == read_rows(tmp_path / "run/second/version_0/metrics.csv") != []


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_missing_package_is_reported_before_any_work(name, tmp_path):
    overrides = {"logger": name, "phoneme.root": "missing", "emotion.root": "missing"}
    with patch("mtlspeech.cli.compose.find_spec", return_value=None):
        result = run_train(tmp_path, overrides)
    assert result.err == f"error: logger={name}: needs an extra: pip install '.[{name}]'\n"
