"""One network: trained until early stopping, and then scored with its best epoch's weights."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden

from mtlspeech.config import TORCHJD_METHODS, TrainConfig
from mtlspeech.corpora.corpus import Split
from mtlspeech.errors import InputError
from mtlspeech.models.network import Network
from mtlspeech.registry import import_from_working_directory
from mtlspeech.runs.results import Curves
from mtlspeech.tasks.base import ScoredOutputs
from mtlspeech.tasks.data import Task
from mtlspeech.training.callbacks import (
    EpochProgressBar,
    ExponentialAveraging,
    History,
    ValidationEarlyStopping,
)
from mtlspeech.training.checkpoints import AtomicCheckpointIO, Checkpoints
from mtlspeech.training.datamodule import CombinedDataModule, TaskDataModule
from mtlspeech.training.datasets import DATASET_CLASSES, BatchSpec
from mtlspeech.training.module import MultiTaskModule
from mtlspeech.training.objectives import TaskObjective
from mtlspeech.training.trainer import build_trainer, translate_lightning_errors
from mtlspeech.training.validation import score_task

SCORED_SPLITS: tuple[Split, ...] = ("validation", "test")
FEATURE_MEMORY_FRACTION = 0.5  # of a GPU, for all tasks
# These do not change the module or the optimizer, which a CUDA graph's replay would ignore.
PASSIVE_CALLBACKS = (Checkpoint, EarlyStopping, ModelSummary, ProgressBar, Timer)
# A replay would skip these.
STEP_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class FitResult(NamedTuple):
    epochs: int
    best_epoch: int
    curves: Curves
    scored: dict[str, dict[Split, ScoredOutputs]]
    """By task."""
    device: torch.device


def count_epoch_steps(tasks: Sequence[Task], config: TrainConfig) -> int:
    """Return the steps in one pass over the smallest task. Separate networks get as many."""
    batch_counts = (
        math.ceil(len(task.splits["train"].labelled_rows) / config.tasks[task.name].batch_size)
        for task in tasks
    )
    return math.ceil(max(config.min_epoch_batches, min(batch_counts)) / config.accumulate_batches)


def build_data_module(
    network: Network, tasks: Sequence[Task], step_count: int, config: TrainConfig
) -> CombinedDataModule:
    modules = []
    for task in tasks:
        task_config = config.tasks[task.name]
        context = network.trunk.training_context
        spec = BatchSpec(task_config.batch_size, task_config.chunk_frames, context, config.augment)
        modules.append(
            TaskDataModule(
                task,
                spec,
                network.context,
                step_count,
                config.accumulate_batches,
                config.run_seed,
                FEATURE_MEMORY_FRACTION / len(config.tasks),
            )
        )
    return CombinedDataModule(modules)


class Fit:
    """Wires a network and its tasks to a Trainer."""

    def __init__(
        self,
        network: Network,
        tasks: Sequence[Task],
        step_count: int,
        config: TrainConfig,
        checkpoint_directory: Path,
        loggers: Sequence[Logger] = (),
        user_callbacks: Sequence[Callback] = (),
    ) -> None:
        objectives = [TaskObjective(task, config.tasks[task.name]) for task in tasks]
        self.module = MultiTaskModule(network, objectives, config.optimization)
        self.data = build_data_module(network, tasks, step_count, config)
        early_stopping = ValidationEarlyStopping(config.patience)
        self.history = History()
        self.checkpoints = Checkpoints(
            checkpoint_directory, "+".join(network.tasks), early_stopping, config.run_seed
        )
        callbacks: list[Callback] = [
            early_stopping,
            self.history,
            *user_callbacks,
            self.checkpoints,
        ]
        if config.weight_averaging:
            callbacks.insert(0, ExponentialAveraging(config.weight_averaging))
        if config.trainer.enable_progress_bar:
            callbacks.append(EpochProgressBar(early_stopping, config.patience))
        self.trainer = build_trainer(
            config.trainer,
            callbacks,
            loggers,
            has_unused_parameters=len(tasks) > 1 or config.net.custom_trunk is not None,
            cuda_graphs=config.cuda_graphs,
            graph_obstacles=_list_graph_obstacles(tasks, config, user_callbacks),
        )

    def train_network(self) -> None:
        """Train from the last stored epoch, if there is one."""
        last_path = self.checkpoints.last_path
        # The processes that DDP spawns import a user's classes from this process's `sys.path`.
        is_distributed = self.trainer.world_size > 1
        search = import_from_working_directory() if is_distributed else nullcontext()
        with translate_lightning_errors(), search:
            self.trainer.fit(
                self.module, self.data, ckpt_path=last_path if last_path.exists() else None
            )

    def score_network(self) -> FitResult:
        """Load the best epoch's weights into the network, fit the decoders, and score each task."""
        files, checkpoints = AtomicCheckpointIO(), self.checkpoints
        if checkpoints.last_path.exists():  # spawned processes may have done the training
            states = files.load_checkpoint(checkpoints.last_path)["callbacks"]
            for callback in (checkpoints, self.history):
                callback.load_state_dict(states[callback.state_key])
        if not checkpoints.best_epoch:
            raise InputError("trainer: these limits end training before any epoch is validated")
        self.module.load_state_dict(files.load_checkpoint(checkpoints.best_path)["state_dict"])
        device = self.trainer.strategy.root_device
        network, scored = self.module.network.eval().to(device), {}
        for data in self.data.modules:
            datasets = [data.build_evaluation_dataset(split) for split in SCORED_SPLITS]
            scored[data.task.name] = score_task(data.task, network, datasets)
        network.cpu()
        curves = self.history.curves
        return FitResult(checkpoints.epochs, checkpoints.best_epoch, curves, scored, device)


def _list_graph_obstacles(
    tasks: Sequence[Task], config: TrainConfig, callbacks: Sequence[Callback]
) -> list[str]:
    """Return the settings that give a step variable shapes, or make it run Python on its values."""
    obstacles = [
        f"{task.name}'s batches of {task.options.sampling_unit}s"
        for task in tasks
        if not DATASET_CLASSES[task.options.sampling_unit].has_fixed_shapes
    ]
    obstacles += [f"{task.name}.loss" for task in tasks if config.tasks[task.name].loss]
    if config.schedule in TORCHJD_METHODS and len(tasks) > 1:
        obstacles.append(f"schedule={config.schedule}")
    if config.cuda_graphs == "auto":
        obstacles += [type(c).__name__ for c in callbacks if not isinstance(c, PASSIVE_CALLBACKS)]
    return obstacles + [
        f"{type(callback).__name__}.{hook}"
        for callback in callbacks
        for hook in STEP_HOOKS
        if is_overridden(hook, callback, Callback)
    ]
