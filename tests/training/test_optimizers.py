"""Muon, the learning rate schedule, weight averaging, and the aggregation of task gradients."""

import copy
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from mtlspeech.errors import InputError
from mtlspeech.runs.results import read_curves
from mtlspeech.training.optimizers import GradientAggregator, Muon
from tests.helpers import prepare_training, run_train, train_successfully
from tests.training.helpers import (
    DETERMINISTIC_DENSE,
    SMALL_CONV,
    BatchRecorder,
    compute_frame_loss,
    fit_network,
    flatten_weights,
)


def test_muon_matches_torchs_muon_on_matrices_and_adamw_on_other_parameters():
    torch.manual_seed(0)
    layer = torch.nn.Linear(12, 20)
    reference, options = copy.deepcopy(layer), {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        Muon([layer.bias], [layer.weight], **options),
        torch.optim.Muon([reference.weight], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([reference.bias], **options),
    ]
    for _ in range(3):
        for parameter, expected in zip(layer.parameters(), reference.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            expected.grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(
        flatten_weights(layer), flatten_weights(reference), atol=4e-3, rtol=0
    )


def test_decay_and_weight_averaging_match_a_torch_loop_over_two_epochs(tiny):
    torch.manual_seed(0)
    overrides = {"learning_rate": 0.007, "learning_rate_falls": True, "weight_averaging": 0.2}
    overrides |= {"weight_decay": 0.5, "adam_per_task": True, "trainer.max_epochs": 2}
    config, tasks, network = prepare_training(tiny | DETERMINISTIC_DENSE | overrides)
    reference = copy.deepcopy(network)
    fit_network(config, tasks, network, recorder := BatchRecorder())

    optimizers = [torch.optim.AdamW(reference.parameters(), weight_decay=0.5) for _ in tasks]
    # The rate falls over the last 70% of training. Step n is at (n + 0.5) / 6 of it.
    learning_rates = [0.007, 0.007, *(0.01 * twelfths / 12 for twelfths in (7, 5, 3, 1))]
    decays = [0, 1 / 11, 2 / 12, 0.2, 0.2, 0.2]
    average = 0
    for step, learning_rate, decay in zip(recorder.steps, learning_rates, decays, strict=True):
        for task, optimizer in zip(network.tasks, optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.zero_grad()
            compute_frame_loss(reference, task, step).backward()
            optimizer.step()
        average = decay * average + (1 - decay) * flatten_weights(reference)
    torch.testing.assert_close(flatten_weights(network), average, rtol=0, atol=1e-5)
    assert (average - flatten_weights(reference)).abs().max() > 1e-4


class RunningMeanRecorder(Callback):
    """Records a batch norm's mean after each step, and in validation."""

    def __init__(self):
        self.training_means, self.validation_mean = [], None

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.training_means.append(pl_module.network.branches[0].norms[0].running_mean.clone())

    def on_validation_batch_start(self, trainer, pl_module, *_):
        self.validation_mean = pl_module.network.branches[0].norms[0].running_mean.clone()


def test_validation_uses_averaged_batch_norm_statistics(tiny):
    overrides = tiny | SMALL_CONV | {"weight_averaging": 0.1}
    fit_network(*prepare_training(overrides), recorder := RunningMeanRecorder())
    first, second, third = recorder.training_means
    expected = 0.1 * (first / 11 + second * 10 / 11) + 0.9 * third
    torch.testing.assert_close(recorder.validation_mean, expected)


@pytest.mark.parametrize("max_epochs", [500, "null"])
def test_learning_rate_warms_up_and_falls_by_max_steps(tiny, max_epochs):
    overrides = {"learning_rate_falls": True, "trainer.max_epochs": max_epochs}
    overrides = tiny | DETERMINISTIC_DENSE | overrides | {"trainer.max_steps": 20}
    learning_rates = []

    def record_learning_rate(trainer, *_):
        learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    callback = LambdaCallback(on_train_batch_start=record_learning_rate)
    fit_network(*prepare_training(overrides), callback)
    # Each step makes two of the 20 updates, so step n is at (2n + 0.5) / 20 of training.
    factors = [0.5, 1, 1, *(remaining / 14 for remaining in (13.5, 11.5, 9.5, 7.5, 5.5, 3.5, 1.5))]
    assert learning_rates == pytest.approx([0.001 * factor for factor in factors])


def test_falling_learning_rate_needs_a_limit(tiny):
    overrides = {"learning_rate_falls": True, "trainer.max_epochs": "null"}
    with pytest.raises(InputError, match=r"learning_rate_falls=true: needs trainer\.max_epochs"):
        fit_network(*prepare_training(tiny | overrides | {"trainer.max_time": "00:00:00:01"}))


@pytest.mark.parametrize(
    ("schedule", "expected"), [("pcgrad", [0.5, 1.5]), ("upgrad", [0.25, 0.75])]
)
def test_conflicting_gradients_are_projected(schedule, expected):
    """(1, 0) and (-1, 1) become (0.5, 0.5) and (0, 1). PCGrad adds them, and UPGrad averages."""
    pytest.importorskip("torchjd")
    trunk = torch.nn.Linear(2, 1, bias=False)
    aggregator = GradientAggregator(schedule, trunk)
    for gradient in ([[1.0, 0.0]], [[-1.0, 1.0]]):
        trunk.weight.grad = torch.tensor(gradient)
        aggregator.collect_gradients()
    aggregator.assign_gradients(seed=0)
    assert trunk.weight.grad[0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("schedule", ["upgrad", "mgda", "aligned_mtl"])
def test_each_aggregator_reduces_both_losses(tiny, tmp_path, schedule):
    pytest.importorskip("torchjd")
    overrides = {"schedule": schedule, "learning_rate": 0.01, "trainer.max_epochs": 4}
    train_successfully(tmp_path, tiny | DETERMINISTIC_DENSE | overrides)
    for task in ("phoneme", "emotion"):
        losses = read_curves(tmp_path)[f"{task}/train_loss"]
        assert losses[4] < 0.9 * losses[1]


def test_errors_name_what_a_schedule_requires(tiny, tmp_path):
    with patch("mtlspeech.config.find_spec", return_value=None):
        assert "needs an extra" in run_train(tmp_path, tiny | {"schedule": "pcgrad"}).err
    conflicting = {"schedule": "sum", "adam_per_task": True}
    assert "needs schedule=alternate" in run_train(tmp_path, tiny | conflicting).err
