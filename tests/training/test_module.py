"""The training step."""

import copy
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.alternatives.paper import PaperNetwork
from benchmarks.alternatives.stock import StockModule
from mtlspeech.training import augmentation
from mtlspeech.training.optimizers import Muon, flatten_gradients
from mtlspeech.utils.devices import CPU
from tests.helpers import prepare_training
from tests.training.helpers import (
    DETERMINISTIC_DENSE,
    ONE_EPOCH,
    SMALL_CONV,
    STEP_COUNT,
    BatchRecorder,
    compute_frame_loss,
    fit_network,
    flatten_weights,
    record_gradients,
)

# On a GPU, each of these waits for the device.
HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


@pytest.mark.parametrize("adam_per_task", [False, True])
def test_each_update_changes_the_trunk_and_one_head_in_task_order(tiny, adam_per_task):
    overrides = tiny | ONE_EPOCH | {"net": "sprop4", "adam_per_task": adam_per_task}
    config, tasks, network = prepare_training(overrides)
    modules = {"trunk": network.trunk} | {name: network.get_head(name) for name in network.tasks}
    snapshots, optimizers = [], []

    def record_weights(optimizer=None, *_):
        snapshots.append({name: flatten_weights(module) for name, module in modules.items()})
        optimizers.append(optimizer)

    record_weights()
    with register_optimizer_step_post_hook(record_weights):
        fit_network(config, tasks, network)
    changed = [
        {name for name in modules if not torch.equal(before[name], after[name])}
        for before, after in pairwise(snapshots)
    ]
    assert changed == [{"trunk", "phoneme"}, {"trunk", "emotion"}] * STEP_COUNT
    assert len(set(optimizers[1:])) == (2 if adam_per_task else 1)


def test_each_forward_pass_uses_the_weights_of_the_previous_update(tiny):
    config, tasks, network = prepare_training(tiny | ONE_EPOCH)
    at_forward, after_update = [], []

    def record_weights(trunk, _):
        if trunk.training:
            at_forward.append(flatten_weights(trunk))

    network.trunk.register_forward_pre_hook(record_weights)
    with register_optimizer_step_post_hook(
        lambda *_: after_update.append(flatten_weights(network.trunk))
    ):
        fit_network(config, tasks, network)
    assert len(at_forward) == 2 * STEP_COUNT
    assert all(map(torch.equal, at_forward[1:], after_update))


def test_weights_equal_those_of_the_stock_lightning_baseline(tiny):
    torch.manual_seed(0)
    config, tasks, network = prepare_training(tiny | DETERMINISTIC_DENSE)
    class_counts = {task.name: len(task.task_type.classes) for task in tasks}
    baseline = StockModule(PaperNetwork([126, 24, 16, 16], class_counts, 0))
    torch.nn.utils.vector_to_parameters(flatten_weights(network), baseline.parameters())
    initial_weights = flatten_weights(network)
    fit_network(config, tasks, network, recorder := BatchRecorder())

    def normalize_batch(task, batch):
        head = network.get_head(task)
        return (batch.inputs[:, 0] - head.mean) / head.std, batch.targets[:, 0]

    steps = ({t: normalize_batch(t, b) for t, (b,) in step.items()} for step in recorder.steps)
    Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(baseline, steps)
    weights = flatten_weights(network)
    assert (weights - initial_weights).abs().mean() > 1e-3
    torch.testing.assert_close(weights, flatten_weights(baseline), rtol=0, atol=2e-5)


def test_sum_schedule_makes_one_update_from_the_weighted_losses(tiny):
    overrides = tiny | DETERMINISTIC_DENSE | {"schedule": "sum", "emotion.weight": 3}
    config, tasks, network = prepare_training(overrides)
    reference = copy.deepcopy(network)
    steps, gradients = record_gradients(config, tasks, network)
    phoneme_loss, emotion_loss = (compute_frame_loss(reference, t.name, steps[0]) for t in tasks)
    (phoneme_loss + 3 * emotion_loss).backward()
    assert len(gradients) == STEP_COUNT
    torch.testing.assert_close(gradients[0], flatten_gradients(list(reference.parameters())))


@pytest.mark.parametrize("optimizer_name", ["adam", "muon"])
@pytest.mark.parametrize("schedule", ["alternate", "sum"])
def test_gradient_clip_limits_the_norm_of_each_update(tiny, schedule, optimizer_name):
    torch.manual_seed(0)
    overrides = {"schedule": schedule, "optimizer": optimizer_name, "gradient_clip": 0.05}
    config, tasks, network = prepare_training(tiny | DETERMINISTIC_DENSE | overrides)
    clipped, unclipped = copy.deepcopy(network), copy.deepcopy(network)
    fit_network(config, tasks, network, recorder := BatchRecorder())

    task_groups = [network.tasks] if schedule == "sum" else [[name] for name in network.tasks]
    for reference, max_norm in ((clipped, 0.05), (unclipped, torch.inf)):
        optimizer = torch.optim.Adam(reference.parameters(), lr=0.001)
        if optimizer_name == "muon":
            others = [*(layer.bias for layer in reference.trunk), *reference.branches.parameters()]
            optimizer = Muon(others, [layer.weight for layer in reference.trunk], weight_decay=0)
        for step in recorder.steps:
            for group in task_groups:
                optimizer.zero_grad()
                sum(compute_frame_loss(reference, task, step) for task in group).backward()
                torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
                optimizer.step()
    torch.testing.assert_close(
        flatten_weights(network), flatten_weights(clipped), rtol=0, atol=2e-6
    )
    assert (network.trunk[0].weight - unclipped.trunk[0].weight).abs().max() > 2e-5


@pytest.mark.parametrize("schedule", ["alternate", "sum"])
def test_two_accumulated_batches_equal_one_of_twice_the_size(tiny, schedule):
    overrides = tiny | DETERMINISTIC_DENSE | {"schedule": schedule, "trainer.max_epochs": 2}
    halves = {"accumulate_batches": 2, "phoneme.batch_size": 32, "emotion.batch_size": 8}
    fits = []
    for changes in ({}, halves):
        torch.manual_seed(0)
        fits.append(fit_network(*prepare_training(overrides | changes)))
    expected, accumulated = fits
    assert accumulated.trainer.global_step == expected.trainer.global_step
    torch.testing.assert_close(*(flatten_weights(fit.module) for fit in fits), rtol=0, atol=2e-5)
    assert accumulated.module.curves == pytest.approx(expected.module.curves, abs=1e-4)


def test_gradient_cosine_compares_the_tasks_trunk_gradients(tiny):
    config, tasks, network = prepare_training(tiny | ONE_EPOCH)
    gradients = []

    def record_gradient(*_):
        gradients.append(torch.cat([p.grad.flatten() for p in network.trunk.parameters()]))

    with register_optimizer_step_post_hook(record_gradient):
        curves = fit_network(config, tasks, network).history.curves
    expected = torch.cosine_similarity(*gradients[:2], dim=0).item()  # only step 0 is measured
    assert curves["gradient_cosine/phoneme+emotion"] == {1: pytest.approx(expected, abs=1e-6)}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put_") else ()
        if any(index is not None and index.dtype == torch.bool for index in indices):
            name = "nonzero"  # which indexing by a mask calls internally
        self.names.add(name)
        return operation(*args, **(kwargs or {}))


class RecordingCallback(Callback):
    """Records from the start of the first step to the end of the last, batch building included."""

    def __init__(self):
        self.recorder = OperationRecorder()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 0:
            self.recorder.__enter__()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == STEP_COUNT - 1:
            self.recorder.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("overrides", "expected_operations"),
    [
        (ONE_EPOCH | {"net.context": 2}, {"searchsorted"}),
        (
            SMALL_CONV | {"experiment": "scratch", "augment.jitter": 0.1, "trainer.precision": 32},
            {"searchsorted", "rand", "sort", "_foreach_lerp_"},
        ),
    ],
    ids=["dense", "conv"],
)
def test_steps_and_batches_read_no_value_from_the_device(
    tiny, monkeypatch, overrides, expected_operations
):
    monkeypatch.setattr(
        augmentation, "NumpyRandomSource", lambda: augmentation.DeviceRandomSource(CPU)
    )
    # A CPU's dropout masks come from numpy, which a dispatch mode forbids.
    overrides = tiny | overrides | {"dropout": 0, "gradient_clip": 1, "accumulate_batches": 2}
    fit_network(*prepare_training(overrides), callback := RecordingCallback())
    assert callback.recorder.names >= expected_operations | {"_fused_adamw_"}
    assert not callback.recorder.names & HOST_READS
