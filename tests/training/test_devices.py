"""What a CPU can show of the GPU paths, with the `meta` device in place of a GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mtlspeech.training import trainer
from mtlspeech.training.augmentation import DeviceRandomSource
from mtlspeech.training.cuda_graphs import WARMUP_CALLS
from mtlspeech.training.datasets import DATASET_CLASSES, BatchSpec, Selection
from mtlspeech.training.fit import Fit
from mtlspeech.training.objectives import RunningMeans, TaskObjective
from mtlspeech.training.optimizers import Muon
from mtlspeech.training.trainer import isolate_process_state
from mtlspeech.training.validation import EvaluationDataset
from mtlspeech.utils.devices import CPU
from tests.helpers import prepare_training
from tests.training.helpers import SMALL_CONV

META = torch.device("meta")
RECIPES = {
    "dense": {"net.context": 2},
    "conv": SMALL_CONV | {"experiment": "scratch", "augment.jitter": 0.1},
}


class SingleDeviceCheck(TorchDispatchMode):
    """Fails on any CPU tensor but a scalar, which a CUDA graph could neither use nor copy."""

    def __init__(self):
        super().__init__()
        self.operation_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), operation
        self.operation_count += 1
        return operation(*args, **(kwargs or {}))


@pytest.fixture(params=RECIPES)
def training(request, tiny, monkeypatch):
    def initialize_source(source, device):
        source.device, source.generator = device, torch.Generator()

    monkeypatch.setattr(DeviceRandomSource, "__init__", initialize_source)
    config, tasks, network = prepare_training(tiny | RECIPES[request.param])
    return config, tasks, network.to(META)


def test_a_step_stays_on_the_device_after_its_first_run(training):
    config, tasks, network = training
    matrices = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    optimizer, means = Muon([], matrices, weight_decay=0.1), RunningMeans()
    optimizer.param_groups[1]["lr"] = torch.tensor(0.1, device=META)
    for task in tasks:
        task_config = config.tasks[task.name]
        context, objective = network.trunk.training_context, TaskObjective(task, task_config)
        spec = BatchSpec(task_config.batch_size, task_config.chunk_frames, context, config.augment)
        features = torch.from_numpy(task.frames.values).to(META)
        dataset = DATASET_CLASSES[task.options.sampling_unit](task, features, spec)
        selection = Selection(torch.arange(dataset.batch_size, device=META), [0])

        def run_step(name=task.name, objective=objective, dataset=dataset, selection=selection):
            inputs, mask, targets = dataset[selection]
            loss, count = objective(network(inputs, name, mask), mask, targets)
            loss.objective.backward()
            means.add_value(name, loss.curves["loss"], count)
            optimizer.step()

        run_step()
        with SingleDeviceCheck() as check:
            run_step()
        assert check.operation_count > 100


def test_validation_outputs_stay_on_the_device(training):
    _, tasks, network = training
    for task in tasks:
        features = torch.from_numpy(task.frames.values).to(META)
        arguments = network.context, 1 << 17, slice(None)
        batch = EvaluationDataset(task, "validation", features, *arguments)[0]
        with SingleDeviceCheck():
            logits, energies = batch.compute_logits(network.eval(), task.name)
            outputs = task.task_type.compute_outputs(logits, energies)
        assert [len(clip) for clip in logits] == [r.frame_count for r in batch.references]
        assert len(outputs) == len(task.splits["validation"].references)


class SimulatedGraph:
    """Runs a step's Python once, at its capture, as a CUDA graph does. A replay only counts."""

    replay_count = 0

    def replay(self):
        SimulatedGraph.replay_count += 1


def test_replayed_steps_count_toward_max_steps_and_keep_a_float_rate(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_list_trainer_obstacles", lambda *_: [])
    monkeypatch.setattr(SimulatedGraph, "replay_count", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in ("Stream", "stream", "graph", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    limits = {"min_epoch_batches": 20, "trainer.limit_train_batches": 20, "trainer.max_steps": 60}
    settings = {"cuda_graphs": True, "learning_rate_falls": True, "weight_averaging": 0.9}
    config, tasks, network = prepare_training(tiny | limits | settings)
    with isolate_process_state(CPU):
        fit = Fit(network, tasks, 20, config, tmp_path)
        fit.train_network()

    # Two updates make a step. Steps with and without gradient cosines each have a graph.
    assert (fit.trainer.global_step, SimulatedGraph.replay_count) == (60, 30 - 2 * WARMUP_CALLS)
    (optimizer_state,) = torch.load(fit.checkpoints.last_path)["optimizer_states"]
    (group,) = optimizer_state["param_groups"]
    assert (group["lr"], type(group["lr"]), group["capturable"]) == (0, float, False)
