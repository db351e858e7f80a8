"""A task's loss and monitored metric, and the running means of its curves."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from mtlspeech.config import TaskConfig
from mtlspeech.errors import InputError
from mtlspeech.registry import ComponentSpec
from mtlspeech.scoring.metrics import Metric
from mtlspeech.tasks.base import Criterion, Examples, Loss
from mtlspeech.tasks.data import Task

Totals = dict[str, tuple[float, float]]
"""The weighted sum and the total weight of each curve."""


class CustomCriterion(nn.Module):
    """Calls the module of `TASK.loss` with the logits and targets of the labelled examples."""

    def __init__(self, spec: ComponentSpec, key: str) -> None:
        super().__init__()
        self.module, self.name = spec.build_instance(key), f"{key}._target_={spec.target}"

    def forward(self, examples: Examples) -> Loss:
        logits, targets = examples.logits[examples.mask], examples.targets[examples.mask]
        try:
            loss = self.module(logits, targets).mean() if len(logits) else logits.sum()
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name}: failed on {list(logits.shape)} logits and {list(targets.shape)} "
                f"targets of {targets.dtype}: {error}"
            ) from error
        return Loss(loss, {"loss": loss.detach()})


class TaskObjective(nn.Module):
    """What the training module needs of a task. It holds no corpus, so it is cheap to copy."""

    def __init__(self, task: Task, config: TaskConfig) -> None:
        super().__init__()
        self.name, self.task_type = task.name, task.task_type
        self.loss_weight, self.metric_name = config.weight, config.metric
        self.criterion: Criterion = (
            CustomCriterion(config.loss, f"{task.name}.loss")
            if config.loss
            else task.task_type.build_criterion(task.splits["train"].references, task.options)
        )

    @property
    def metric(self) -> Metric:
        return self.task_type.get_metrics()[self.metric_name]

    def forward(self, logits: Tensor, mask: Tensor, targets: Tensor) -> tuple[Loss, Tensor]:
        """Return the loss of `[batch, time, outputs]` logits, and its number of examples."""
        examples = self.task_type.select_examples(logits.float(), mask, targets)
        return self.criterion(examples), examples.mask.sum()


class RunningMeans:
    """Weighted means that stay on the device until the epoch ends, so no step waits for a GPU.

    They are updated in place, as a CUDA graph requires.
    """

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor, Tensor]] = {}

    def add_value(self, name: str, value: Tensor, weight: Tensor) -> None:
        if name not in self._totals:
            self._totals[name] = torch.zeros_like(value), torch.zeros_like(weight)
        value_sum, weight_sum = self._totals[name]
        value_sum.addcmul_(value, weight)
        weight_sum.add_(weight)

    def take_totals(self) -> Totals:
        """Return the totals since the last call."""
        totals = {name: (pair[0].item(), pair[1].item()) for name, pair in self._totals.items()}
        for value_sum, weight_sum in self._totals.values():
            value_sum.zero_()
            weight_sum.zero_()
        return totals


def compute_means(process_totals: Iterable[Mapping[str, tuple[float, float]]]) -> dict[str, float]:
    """Return each curve's mean over all processes, unless it had no values."""
    merged: Totals = {}
    for totals in process_totals:
        for name, (value_sum, weight_sum) in totals.items():
            previous = merged.get(name, (0, 0))
            merged[name] = previous[0] + value_sum, previous[1] + weight_sum
    return {name: value_sum / weight for name, (value_sum, weight) in merged.items() if weight}
