"""A user's callbacks, from the config and from Python."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from mtlspeech import InputError, train_model
from mtlspeech.runs.results import read_curves
from tests.helpers import Interrupter, read_run_files, run_train, train_successfully

CALLBACKS = "lightning.pytorch.callbacks"


class MetricRecorder(Callback):
    def __init__(self):
        self.curves = {}

    def on_validation_end(self, trainer, pl_module):
        for name, value in trainer.callback_metrics.items():
            self.curves.setdefault(name, {})[trainer.current_epoch + 1] = value.item()


class EpochCounter(Callback):
    """Appends its count to a file when a fit ends. The count is checkpoint state."""

    def __init__(self, path):
        self.path, self.epoch_count = Path(path), 0

    def state_dict(self):
        return {"epoch_count": self.epoch_count}

    def load_state_dict(self, state_dict):
        self.epoch_count = state_dict["epoch_count"]

    def on_train_epoch_end(self, trainer, pl_module):
        self.epoch_count += 1

    def on_fit_end(self, trainer, pl_module):
        with self.path.open("a", encoding="utf-8") as file:
            print(*pl_module.network.tasks, self.epoch_count, file=file)


def test_callback_metrics_hold_each_epochs_curves(tiny, tmp_path):
    train_model(tiny, tmp_path, callbacks=[recorder := MetricRecorder()])
    curves = read_curves(tmp_path)
    assert recorder.curves.keys() == curves.keys() | {"validation_score"}
    for name, points in curves.items():
        assert recorder.curves[name] == pytest.approx(points)


def test_configured_callback_is_built_for_each_network_and_resumes(tiny, tmp_path):
    counter = {"_target_": f"{__name__}.EpochCounter", "args": {"path": tmp_path / "counts"}}
    config = tiny | {"net": "sref3", "callbacks": {"counter": counter}}
    with pytest.raises(KeyboardInterrupt):
        train_model(config, tmp_path / "run", callbacks=[Interrupter(epoch=1)])
    train_model(config, tmp_path / "run")
    assert (tmp_path / "counts").read_text("utf-8").splitlines() == ["phoneme 2", "emotion 2"]


def test_model_checkpoint_monitors_a_curve_and_changes_no_result(tiny, tmp_path):
    overrides = tiny | {"trainer.max_epochs": 3, "learning_rate": 0.02}
    train_successfully(tmp_path / "expected", overrides)
    overrides |= {
        "callbacks.save._target_": f"{CALLBACKS}.ModelCheckpoint",
        "callbacks.save.args.monitor": "emotion/validation_loss",
        "callbacks.save.args.dirpath": tmp_path / "saved",
    }
    train_successfully(tmp_path / "run", overrides)
    losses = read_curves(tmp_path / "run")["emotion/validation_loss"]
    (path,) = (tmp_path / "saved").iterdir()
    assert torch.load(path)["epoch"] + 1 == min(losses, key=losses.get)
    files, expected = (read_run_files(tmp_path / name) for name in ("run", "expected"))
    del files[Path("identity.json")], expected[Path("identity.json")]
    assert files == expected


def test_lightnings_monitoring_callbacks_resume_with_the_last_epochs_state(tiny, tmp_path):
    config = tiny | {"trainer.max_epochs": 9}

    def build_callbacks():
        """The loss falls, but never by `min_delta`: epoch 1 has the maximum, and 3 is the last."""
        return [
            ModelCheckpoint(monitor="phoneme/train_loss", mode="max"),
            EarlyStopping("phoneme/train_loss", min_delta=100, patience=2),
        ]

    with pytest.raises(KeyboardInterrupt):
        train_model(config, tmp_path, callbacks=[*build_callbacks(), Interrupter(epoch=1)])
    results = train_model(config, tmp_path, callbacks=build_callbacks())
    assert results.tasks["phoneme"].epochs == 3
    assert [torch.load(path)["epoch"] for path in tmp_path.rglob("epoch=*.ckpt")] == [0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"_target_": "torch.nn.ReLU"}, "torch.nn.ReLU: should be a lightning.pytorch.Callback"),
        ({"_target_": f"{CALLBACKS}.Timer", "args.speed": 1}, "callbacks.x.args={'speed': 1}: "),
        (
            {"_target_": f"{CALLBACKS}.ModelCheckpoint", "args.monitor": "val_loss"},
            "could not find the monitored key",
        ),
    ],
)
def test_invalid_callback_is_an_input_error(tiny, tmp_path, overrides, message):
    result = run_train(tmp_path, tiny | {f"callbacks.x.{k}": v for k, v in overrides.items()})
    assert result.status == 1
    assert message in result.err


def test_callback_state_that_cannot_be_loaded_safely_is_named(tiny, tmp_path):
    counter = EpochCounter(tmp_path / "counts")
    counter.state_dict = lambda: {"path": counter.path}
    with pytest.raises(InputError, match=r"contains pathlib\..*Path.*state_dict"):
        train_model(tiny, tmp_path, callbacks=[counter])
    assert counter.epoch_count == 1
