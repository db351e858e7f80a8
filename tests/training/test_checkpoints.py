"""Deferred checkpoints, which a GPU uses."""

from types import SimpleNamespace

import pytest
import torch

from mtlspeech import InputError, train_model
from mtlspeech.training import checkpoints, trainer
from mtlspeech.training.checkpoints import AtomicCheckpointIO
from tests.helpers import Interrupter, read_run_files, write_text


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def read_checkpoints(directory):
    return {path.name: torch.load(path)["weight"].item() for path in directory.iterdir()}


def test_checkpoints_are_copied_and_written_once_in_each_interval(clock, tmp_path):
    checkpoint_io, weight = AtomicCheckpointIO(interval_seconds=30), torch.zeros(())

    def save_at(seconds, name):
        clock.seconds = seconds
        checkpoint_io.save_checkpoint({"weight": weight.fill_(seconds)}, tmp_path / name)

    best, last = "task-best.ckpt", "task-last.ckpt"
    for seconds, name in ((10, best), (20, last), (29, last), (30, best)):
        save_at(seconds, name)
    assert read_checkpoints(tmp_path) == {}
    save_at(31, last)
    assert read_checkpoints(tmp_path) == {best: 30, last: 31}
    save_at(59, best)
    assert read_checkpoints(tmp_path) == {best: 30, last: 31}
    checkpoint_io.teardown()
    assert read_checkpoints(tmp_path) == {best: 59, last: 31}

    save_at(60, "spawned")  # `ddp_spawn` returns its weights in a file, after teardown
    assert read_checkpoints(tmp_path)["spawned"] == 60


def test_interrupted_fit_writes_its_deferred_checkpoints_and_resumes_exactly(
    tiny, tmp_path, monkeypatch
):
    config = tiny | {"trainer.max_epochs": 4, "weight_averaging": 0.5, "learning_rate_falls": True}
    train_model(config, tmp_path / "expected")
    monkeypatch.setattr(trainer, "AtomicCheckpointIO", lambda _: AtomicCheckpointIO(3600))
    with pytest.raises(KeyboardInterrupt):  # after a step has changed the weights in place
        train_model(config, tmp_path / "resumed", callbacks=[Interrupter(epoch=2)])
    (last_path,) = (tmp_path / "resumed").rglob("*-last.ckpt")
    assert torch.load(last_path)["epoch"] == 1
    train_model(config, tmp_path / "resumed")
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "expected")


@pytest.mark.parametrize("content", ["", "not a checkpoint"])
def test_damaged_checkpoint_is_an_input_error(tmp_path, content):
    with pytest.raises(InputError, match=r"last\.ckpt: damaged"):
        AtomicCheckpointIO().load_checkpoint(write_text(tmp_path / "last.ckpt", content))
