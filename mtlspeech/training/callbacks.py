"""Callbacks that observe training, and the one that averages its weights."""

import logging
import sys
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, combinations
from typing import Any, Literal, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
from lightning.pytorch.utilities import rank_zero_only
from rich.progress import Progress
from torch import Tensor, nn

from mtlspeech.reporting.tables import format_score
from mtlspeech.runs.results import COSINE, Curves
from mtlspeech.training.module import MONITOR_KEY, MultiTaskModule
from mtlspeech.training.objectives import RunningMeans, compute_means
from mtlspeech.training.optimizers import flatten_gradients, list_trainable_parameters
from mtlspeech.utils.console import build_progress_bar
from mtlspeech.utils.devices import set_float32_precision

log = logging.getLogger("mtlspeech")
COSINE_INTERVAL_STEPS = 4
AVERAGING_WARMUP_STEPS = 10


class ValidationEarlyStopping(EarlyStopping):
    """A class of its own, so that its state key differs from that of a user's `EarlyStopping`."""

    def __init__(self, patience: int | None) -> None:
        # Without a patience it never stops, but still finds the best epoch.
        patience = patience or sys.maxsize
        super().__init__(MONITOR_KEY, patience=patience, mode="max", check_on_train_epoch_end=False)


class GradientCosines(Callback):
    """Logs each epoch's mean cosine between the trunk gradients of each pair of tasks."""

    def __init__(self) -> None:
        self.is_measuring = False
        self._gradients: list[Tensor] = []
        self._backward_count = 0
        self._means = RunningMeans()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.is_measuring = len(batch) > 1 and batch_idx % COSINE_INTERVAL_STEPS == 0

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(MultiTaskModule, pl_module)
        self._backward_count += 1
        if not self.is_measuring or self._backward_count % module.config.accumulate_batches:
            return
        self._gradients.append(flatten_gradients(list_trainable_parameters(module.network.trunk)))
        if len(self._gradients) < len(module.network.tasks):
            return
        by_task = dict(zip(module.network.tasks, self._gradients, strict=True))
        for first, second in combinations(by_task, 2):
            norms = by_task[first].norm() * by_task[second].norm()
            cosine = (by_task[first] @ by_task[second] / norms).float()
            name = f"{COSINE}/{first}+{second}"
            self._means.add_value(name, cosine.nan_to_num(0, 0, 0), cosine.isfinite().float())
        self._gradients = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cast(MultiTaskModule, pl_module).curves |= compute_means([self._means.take_totals()])


class History(Callback):
    """Logs the curves by epoch. Lightning's steps would count each task's update."""

    def __init__(self) -> None:
        self.curves: Curves = {}
        handlers = logging.getLogger().handlers
        self.log_files = [h.baseFilename for h in handlers if isinstance(h, logging.FileHandler)]

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves = state_dict["curves"]

    @rank_zero_only
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.log_files and not logging.getLogger().handlers:  # DDP has spawned this process
            line_format = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"
            logging.basicConfig(filename=self.log_files[0], encoding="utf-8", format=line_format)
            log.setLevel(logging.INFO)
        # An interrupted run loses its buffered events, so a resumed one logs them again.
        for epoch in sorted({epoch for points in self.curves.values() for epoch in points}):
            values = {
                name: points[epoch] for name, points in self.curves.items() if epoch in points
            }
            for logger in trainer.loggers:
                logger.log_metrics(values, step=epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values, epoch = cast(MultiTaskModule, pl_module).curves, trainer.current_epoch + 1
        trainer.callback_metrics.update({name: torch.tensor(v) for name, v in values.items()})
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        log.info("epoch %d: %s", epoch, ", ".join(f"{k} {v:.4f}" for k, v in values.items()))
        for name, value in values.items():
            self.curves.setdefault(name, {})[epoch] = value
        for logger in trainer.loggers:
            logger.log_metrics(values, step=epoch)


class EpochProgressBar(Callback):
    """One line for a fit: the epoch's steps, the validation scores, and the patience used."""

    def __init__(self, early_stopping: EarlyStopping, patience: int | None) -> None:
        self.early_stopping, self.patience = early_stopping, patience

    @cached_property
    def bar(self) -> Progress:
        """Built in the process that shows it, since it cannot be pickled."""
        bar = build_progress_bar()
        self.task_id = bar.add_task("", note="")
        return bar

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.tasks[0].finished_time = None  # keeps the clock running after a full bar
        self.bar.update(
            self.task_id,
            description=f"epoch {trainer.current_epoch + 1}",
            completed=0,
            total=trainer.num_training_batches,
        )

    def on_train_batch_end(self, *args: Any) -> None:
        self.bar.advance(self.task_id)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, scores = cast(MultiTaskModule, pl_module), []
        for objective in module.objectives:
            score = module.curves[f"{objective.name}/validation_{objective.metric_name}"]
            scores.append(f"{objective.name} {format_score(score, objective.metric)}")
        limit = f"/{self.patience}" if self.patience else ""
        note = f"{' '.join(scores)}  not improved {self.early_stopping.wait_count}{limit}"
        self.bar.update(self.task_id, note=note)

    @rank_zero_only
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.stop()

    @rank_zero_only
    def on_exception(self, *args: Any) -> None:
        self.bar.stop()


class Float32Precision(Callback):
    """Sets a GPU's float32 products for the training steps, in each process."""

    def __init__(self, precision: Literal["ieee", "tf32"]) -> None:
        self.precision, self._context = precision, ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._context.enter_context(set_float32_precision(self.precision))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._context.close()

    def on_exception(self, *args: Any) -> None:
        self._context.close()


class ExponentialAveraging(WeightAveraging):
    """Validates and stores a moving average of the weights, whose decay has a warm-up."""

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._device = trainer.strategy.root_device  # the module is not there yet
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._average_model is not None
        self._averages = _list_float_tensors(self._average_model.module)
        self._weights = _list_float_tensors(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Replaces `AveragedModel.update_parameters`, which waits for the GPU in each step."""
        step = trainer.current_epoch * trainer.num_training_batches + batch_idx
        decay = min(self.decay, step / (step + AVERAGING_WARMUP_STEPS))
        torch._foreach_lerp_(self._averages, self._weights, 1 - decay)


def _list_float_tensors(module: nn.Module) -> list[Tensor]:
    tensors = chain(module.parameters(), module.buffers())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
