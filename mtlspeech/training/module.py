"""The paper's training procedure."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, cycle
from statistics import fmean
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR

from mtlspeech.config import OptimizationConfig
from mtlspeech.errors import InputError
from mtlspeech.models.network import Network
from mtlspeech.tasks.base import Array, Reference
from mtlspeech.training.datasets import Batch, stack_targets
from mtlspeech.training.objectives import RunningMeans, TaskObjective, compute_means
from mtlspeech.training.optimizers import GradientAggregator, build_optimizer, build_schedule
from mtlspeech.training.validation import EvaluationBatch
from mtlspeech.utils.devices import move_to_cpu

MONITOR_KEY = "validation_score"
Value = TypeVar("Value")


class MultiTaskModule(LightningModule):
    def __init__(
        self, network: Network, objectives: Sequence[TaskObjective], config: OptimizationConfig
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network, self.objectives, self.config = network, list(objectives), config
        self.losses = nn.ModuleList(objectives)  # a custom loss can have parameters
        self.schedule = config.schedule if len(objectives) > 1 else "alternate"
        self.curves: dict[str, float] = {}
        """The last epoch's losses and scores, by names such as `emotion/train_loss`."""
        self._means = RunningMeans()
        self._outputs: dict[str, list[tuple[Reference, Array]]] = defaultdict(list)

    def training_step(self, batches: dict[str, list[Batch]]) -> None:
        """Figure 3 of the paper: each task in turn updates the shared trunk and its own head."""
        if self.schedule != "alternate":
            self._run_joint_step(batches)
            return
        for objective, optimizer in zip(self.objectives, cycle(self._get_optimizers())):
            # The idle head's gradients must be None: on zeros, Adam's momentum would move it.
            optimizer.zero_grad(set_to_none=True)
            self._compute_gradients(objective, batches[objective.name])
            optimizer.step()

    def _run_joint_step(self, batches: dict[str, list[Batch]]) -> None:
        """Compute every task's gradient at the same weights, and then make one update."""
        (optimizer,) = self._get_optimizers()
        aggregator = GradientAggregator(self.schedule, self.network.trunk)
        optimizer.zero_grad(set_to_none=True)
        for objective in self.objectives:
            self._compute_gradients(objective, batches[objective.name])
            aggregator.collect_gradients()
        aggregator.assign_gradients(seed=self.global_step)
        optimizer.step()

    def _compute_gradients(self, objective: TaskObjective, batches: list[Batch]) -> None:
        """Run the forward and backward pass on each of the `accumulate_batches` batches."""
        for inputs, mask, targets in batches:
            logits = self.network(inputs, objective.name, mask)
            loss, example_count = objective(logits, mask, targets)
            self.manual_backward(loss.objective * (objective.loss_weight / len(batches)))
            for name, value in loss.curves.items():
                self._means.add_value(f"{objective.name}/train_{name}", value, example_count)

    def _get_optimizers(self) -> list[Any]:
        optimizers = self.optimizers()
        return optimizers if isinstance(optimizers, list) else [optimizers]

    def configure_optimizers(self) -> tuple[list[torch.optim.AdamW], list[LambdaLR]]:
        # A fused optimizer unscales float16 gradients itself, after clipping and Muon need them.
        is_fused = self.trainer.precision != "16-mixed"
        optimizers = [
            build_optimizer(self, self.network.trunk, self.config, is_fused)
            for _ in range(len(self.objectives) if self.config.adam_per_task else 1)
        ]
        if not self.config.learning_rate_falls:
            return optimizers, []
        updates_per_step = len(self.objectives) if self.schedule == "alternate" else 1
        schedule = build_schedule(self.trainer, updates_per_step)
        return optimizers, [LambdaLR(optimizer, schedule) for optimizer in optimizers]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.config.gradient_clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.config.gradient_clip)

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        for scheduler_config in self.trainer.lr_scheduler_configs:
            scheduler_config.scheduler.step()  # type: ignore[call-arg]

    def on_validation_start(self) -> None:
        self._synchronize_batch_norms()

    def on_validation_epoch_start(self) -> None:
        self._synchronize_batch_norms()  # again, since weight averaging has swapped them

    def _synchronize_batch_norms(self) -> None:
        """Average the statistics over processes, which must all validate the same network."""
        for name, buffer in self.named_buffers():
            if name.endswith((".running_mean", ".running_var")):
                buffer.copy_(self.trainer.strategy.reduce(buffer))

    def validation_step(
        self, batch: EvaluationBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not batch.references:  # the batch had fewer utterances than there are processes
            return
        objective = self.objectives[dataloader_idx]
        with torch.autocast(self.device.type, enabled=False):
            logits, energies = batch.compute_logits(self.network, objective.name)
            outputs = objective.task_type.compute_outputs(logits, energies)
            frame_counts = torch.tensor(list(map(len, logits)))
            mask = torch.arange(int(frame_counts.max())) < frame_counts[:, None]
            loss, example_count = objective(
                pad_sequence(logits, batch_first=True),
                mask.to(self.device),
                stack_targets(batch.references).to(self.device),
            )
        self._means.add_value(
            f"{objective.name}/validation_loss", loss.curves["loss"], example_count
        )
        arrays = (output.numpy() for output in move_to_cpu(outputs))
        self._outputs[objective.name] += zip(batch.references, arrays, strict=True)

    def on_validation_epoch_end(self) -> None:
        self.curves = compute_means(self._gather_objects(self._means.take_totals()))
        for name, value in self.curves.items():
            if not math.isfinite(value):
                raise InputError(
                    f"{name} is not finite in epoch {self.current_epoch + 1}; "
                    f"try a learning_rate below {self.config.learning_rate:g}"
                )
        monitored = []
        for objective in self.objectives:
            pairs = chain(*self._gather_objects(self._outputs.pop(objective.name, [])))
            references, outputs = zip(*pairs, strict=True)
            scores = objective.task_type.score_outputs(references, outputs, is_final=False).scores
            self.curves |= {f"{objective.name}/validation_{k}": v for k, v in scores.items()}
            sign = 1 if objective.metric.higher_is_better else -1
            monitored.append(sign * scores[objective.metric_name])
        self.log(MONITOR_KEY, fmean(monitored), logger=False)

    def _gather_objects(self, value: Value) -> list[Value]:
        """Return every process's `value`."""
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values
