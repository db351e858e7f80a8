"""From gradients to weights: optimizers, the learning rate, and aggregation over tasks."""

import math
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from mtlspeech.config import TORCHJD_METHODS, OptimizationConfig
from mtlspeech.errors import InputError

WARMUP_FRACTION, DECAY_FRACTION = 0.05, 0.7
MUON_MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


def build_optimizer(
    module: nn.Module, trunk: nn.Module, config: OptimizationConfig, is_fused: bool = True
) -> torch.optim.AdamW:
    """Return the optimizer of `module`. Without weight decay, AdamW is the paper's Adam."""
    options: dict[str, Any] = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
    if config.optimizer == "adam":
        return torch.optim.AdamW(module.parameters(), fused=is_fused or None, **options)
    matrices = dict.fromkeys(parameter for parameter in trunk.parameters() if parameter.ndim > 1)
    others = [parameter for parameter in module.parameters() if parameter not in matrices]
    return Muon(others, list(matrices), fused=is_fused or None, **options)


def build_schedule(trainer: Trainer, updates_per_step: int) -> Callable[[int], float]:
    """Return a step's learning rate factor: it rises, holds, and falls to zero at the limit."""
    epoch_limit = float(trainer.estimated_stepping_batches)  # this loads `num_training_batches`
    if (trainer.max_epochs or -1) > 0:
        epoch_limit = trainer.num_training_batches * (trainer.max_epochs or 0)
    max_steps = trainer.max_steps  # -1 for no limit
    if math.isinf(epoch_limit):  # the rate would stay at zero
        raise InputError("learning_rate_falls=true: needs trainer.max_epochs or trainer.max_steps")

    def compute_factor(step: int) -> float:
        progress = max((step + 0.5) / epoch_limit, (updates_per_step * step + 0.5) / max_steps)
        return max(0, min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION))

    return compute_factor


class Muon(torch.optim.AdamW):
    """Updates `matrices` by their orthogonalized momentum, and the other parameters by AdamW.

    After Jordan et al. 2024, at the scale of Liu et al. 2025. `torch.optim.Muon` rejects
    convolutions, and uses bfloat16 even on processors where that is 20 times slower.
    """

    def __init__(
        self, others: Iterable[nn.Parameter], matrices: Iterable[nn.Parameter], **options: Any
    ) -> None:
        super().__init__([{"params": others}, {"params": matrices}], **options)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None  # Lightning clips gradients in the closure
        group = self.param_groups[1]
        with torch.no_grad():
            for matrix in group["params"]:
                if matrix.grad is not None:
                    self._update_matrix(matrix, matrix.grad, group["lr"], group["weight_decay"])
                    matrix.grad = None  # so that AdamW skips it
        super().step()
        return loss

    def _update_matrix(
        self, matrix: Tensor, gradient: Tensor, learning_rate: float | Tensor, weight_decay: float
    ) -> None:
        if not (state := self.state[matrix]):  # Adam's `load_state_dict` requires a step
            state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
        momentum = state["momentum"].lerp_(gradient, 1 - MUON_MOMENTUM)
        update = orthogonalize_matrix(gradient.lerp(momentum, MUON_MOMENTUM).flatten(1))
        step_size = -learning_rate * (ADAMW_UPDATE_RMS * max(update.shape) ** 0.5)
        matrix.mul_(1 - learning_rate * weight_decay)
        matrix.addcmul_(update.reshape(matrix.shape), torch.as_tensor(step_size))


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return the same singular vectors with values near one, by the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = gram.addmm(gram, gram, beta=cubic, alpha=quintic)
        matrix = matrix.addmm(polynomial, matrix, beta=linear)
    return matrix


class GradientAggregator:
    """Combines the tasks' trunk gradients by `schedule`. Each head keeps its task's gradient."""

    def __init__(self, schedule: str, trunk: nn.Module) -> None:
        self.parameters = list_trainable_parameters(trunk)
        self.gradients: list[Tensor] = []
        self.method: Callable[[Tensor], Tensor] | None = None
        if schedule != "sum":
            self.method = getattr(import_module("torchjd.aggregation"), TORCHJD_METHODS[schedule])()

    def collect_gradients(self) -> None:
        """Take the trunk's gradients, after each task's backward pass."""
        self.gradients.append(flatten_gradients(self.parameters))
        for parameter in self.parameters:
            parameter.grad = None

    def assign_gradients(self, seed: int) -> None:
        """Give the trunk the combined gradient. All processes must pass the same `seed`."""
        jacobian = torch.stack(self.gradients)
        if self.method is None or not jacobian.sum().isfinite():  # a solver would crash on that
            combined = jacobian.sum(dim=0)
        else:
            with (
                torch.random.fork_rng(devices=[]),
                torch.autocast(jacobian.device.type, enabled=False),
            ):
                torch.default_generator.manual_seed(seed)
                combined = self.method(jacobian)
        gradients = combined.split([parameter.numel() for parameter in self.parameters])
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)


def list_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flatten_gradients(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Return the gradients as one vector, with zeros for a parameter that was not used."""
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    )
