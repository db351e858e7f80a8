"""Stopping and resuming a job, and reusing its directory."""

import errno
import os
import shutil
import signal
import weakref
from itertools import count
from unittest.mock import patch

import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mtlspeech.cli.signals import Stopped
from mtlspeech.training import checkpoints
from mtlspeech.training.module import MultiTaskModule
from tests.helpers import read_json, read_run_files, run_train, train_successfully, write_text

EARLY_STOP = {"trainer.max_epochs": 30, "patience": 2, "learning_rate": 0.02}


def stop_at_checkpoint(write_number):
    """Patch that checkpoint write, counted from one, to act as SIGINT."""
    open_atomic, write_numbers = checkpoints.open_atomic, count(1)

    def open_or_stop(path):
        if next(write_numbers) == write_number:
            raise Stopped(signal.SIGINT)
        return open_atomic(path)

    return patch.object(checkpoints, "open_atomic", open_or_stop)


def forbid_training():
    return patch.object(MultiTaskModule, "manual_backward", side_effect=AssertionError)


@pytest.mark.parametrize(
    "variant",
    [
        {"net": "sprop3"},
        {"net": "sref3"},
        {"learning_rate_falls": True, "weight_averaging": 0.9, "accumulate_batches": 2},
    ],
    ids=["shared", "separate", "scheduled"],
)
def test_repeated_stops_change_no_result(tiny, tmp_path, variant):
    overrides = tiny | EARLY_STOP | variant | {"adam_per_task": True}
    results = train_successfully(tmp_path / "expected", overrides)
    assert max(task["epochs"] for task in results["tasks"].values()) < 30
    stop_count = 0
    while True:
        with stop_at_checkpoint(3):
            if (result := run_train(tmp_path / "resumed", overrides)).status != 130:
                break
        stop_count += 1
    assert (result.status, stop_count > 1, "(resuming)" in result.out) == (0, True, True)
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "expected")
    events = EventAccumulator(str(tmp_path / "resumed/tensorboard")).Reload()
    epochs = [point.step for point in events.Scalars("phoneme/train_loss")]
    assert epochs == list(range(1, results["tasks"]["phoneme"]["epochs"] + 1))
    assert not list(tmp_path.rglob("*-last.ckpt"))


@pytest.mark.parametrize("limit", [EARLY_STOP, {}, {"trainer.max_steps": 60}])
def test_completed_fit_is_not_trained_further_even_after_a_move(tiny, tmp_path, limit):
    train_successfully(tmp_path / "expected", tiny | limit)
    with patch("mtlspeech.training.fit.score_task", side_effect=Stopped(signal.SIGTERM)):
        assert run_train(tmp_path / "resumed", tiny | limit).status == 143
    moved = (tmp_path / "resumed").rename(tmp_path / "moved")
    with forbid_training():
        train_successfully(moved, tiny | limit)
    assert read_run_files(moved) == read_run_files(tmp_path / "expected")


def test_full_disk_is_reported_and_the_job_resumes(tiny, tmp_path):
    train_successfully(tmp_path / "expected", tiny)
    fsync = os.fsync

    def fail_after_first_epoch(file):
        if list(tmp_path.rglob("*-last.ckpt")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    with patch("os.fsync", fail_after_first_epoch):
        result = run_train(tmp_path / "full", tiny)
    assert (result.status, ".ckpt: No space left on device" in result.err) == (1, True)
    assert "(resuming)" in run_train(tmp_path / "full", tiny).out
    assert read_run_files(tmp_path / "full") == read_run_files(tmp_path / "expected")


def test_extended_sweep_runs_only_the_new_jobs(tiny, tmp_path):
    assert run_train(tmp_path, tiny | {"seed": "0"}, "-m").status == 0
    (results_path,) = tmp_path.glob("*/results.json")
    mtime_ns = results_path.stat().st_mtime_ns
    extended = run_train(tmp_path, tiny | {"seed": "0,1"}, "-m")
    assert (extended.status, extended.out.count("is already finished")) == (0, 1)
    with forbid_training():  # an explicit default changes the directory name, not the identity
        assert run_train(tmp_path, tiny | {"seed": "0,1", "patience": 10}, "-m").status == 0
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 2
    assert results_path.stat().st_mtime_ns == mtime_ns


def test_stopped_sweep_resumes_with_a_different_cache_directory(tiny, tmp_path):
    with stop_at_checkpoint(3):
        run_train(tmp_path / "sweep", tiny, "-m")
    assert "(resuming)" in run_train(tmp_path / "sweep", tiny | {"cache_dir": tmp_path}, "-m").out
    (log,) = (tmp_path / "sweep").glob("*/train.log")
    assert log.with_name("results.json").exists()


@pytest.fixture(params=["finished", "stopped"])
def stored_overrides(request, tiny, tiny_iemocap, tmp_path):
    """The overrides of a run in `tmp_path / "run"`, on a copy of the corpus."""
    overrides = tiny | {"emotion.root": shutil.copytree(tiny_iemocap, tmp_path / "corpus")}
    with stop_at_checkpoint(3 if request.param == "stopped" else 0):
        run_train(tmp_path / "run", overrides)
    return overrides


def test_directory_is_rejected_after_a_change_of_settings_or_audio(stored_overrides, tmp_path):
    run, before = tmp_path / "run", read_run_files(tmp_path / "run")

    def read_error(**changes):
        result = run_train(run, stored_overrides | changes)
        assert result.status == 1
        return result.err

    assert "learning_rate was 0.001 and is now 0.002" in read_error(learning_rate=0.002)
    audio = next((tmp_path / "corpus").rglob("Ses01*_F000.wav"))
    original = audio.read_bytes()
    audio.write_bytes(original[:-2] + b"\x01\x02")
    assert "the audio or labels of emotion have changed" in read_error()
    audio.write_bytes(original)
    assert read_run_files(run) == before

    moved = (tmp_path / "corpus").rename(tmp_path / "moved")
    assert (
        run_train(
            run, stored_overrides | {"emotion.root": moved, "cache_dir": tmp_path / "c"}
        ).status
        == 0
    )


def test_finished_run_without_an_identity_is_not_overwritten(tiny, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "identity.json").unlink()
    assert "already holds a finished run, from an earlier release" in run_train(run, tiny).err
    assert read_json(run / "results.json") == read_json(tiny_run / "results.json")


def test_sweep_frees_the_network_of_each_finished_job(tiny, tmp_path):
    live_networks, counts = weakref.WeakSet(), []

    def count_live_networks(module):
        counts.append(len(live_networks))
        live_networks.add(module.network)

    with patch.object(MultiTaskModule, "on_fit_start", count_live_networks):
        run_train(tmp_path, tiny | {"learning_rate": "0.1,1e30,0.2"}, "-m")
    assert counts == [0, 0, 0]


def test_user_files_in_the_run_directory_are_kept(tiny, tmp_path):
    names = ("tensorboard/events.out.tfevents.mine", ".notes.partial")
    paths = [write_text(tmp_path / name, "mine") for name in names]
    train_successfully(tmp_path, tiny)
    assert [path.read_text("utf-8") for path in paths] == ["mine", "mine"]


def test_locked_directory_rejects_a_second_job(tiny, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "another job is running" in run_train(tmp_path, tiny).err
