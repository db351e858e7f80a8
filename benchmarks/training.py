"""The time of a `sprop3` training step, compared with stock Lightning and a plain PyTorch loop.

A step is one update on 4,096 phoneme frames and one on 1,024 emotion frames, including batching.
The dense matrix products alone are timed as a reference. Each measurement runs in a new process,
and the implementations are interleaved, so that background load affects all of them.
"""

import argparse
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from benchmarks.alternatives.paper import build_paper_network, iterate_plain_steps
from benchmarks.alternatives.stock import StockModule, build_stock_loaders
from benchmarks.inputs import prepare_job
from benchmarks.measurement import call_in_new_process, describe_hardware
from mtlspeech.config import TrainConfig
from mtlspeech.kernels import is_amd, onednn_linear
from mtlspeech.models.network import Network
from mtlspeech.tasks.data import Task
from mtlspeech.training.callbacks import GradientCosines
from mtlspeech.training.fit import Fit
from mtlspeech.training.run import build_model_card
from mtlspeech.training.trainer import isolate_process_state, select_fastest_precision
from mtlspeech.utils.console import build_table, iterate_with_progress, stdout
from mtlspeech.utils.runtime import keep_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REPEAT_COUNT = 3
WARMUP_STEPS = 20 if DEVICE.type == "cuda" else 2  # on a GPU they include the graph's capture
GPU_STEP_COUNT = 275  # one epoch at TIMIT's size
BASELINE_NAMES = ("stock", "plain loop", "matmuls")
# The demo speech at the batch sizes of real corpora. Validation follows the last timed step.
COMMON_OVERRIDES = (
    "net=sprop3",
    "phoneme.root=null",
    "emotion.root=null",
    "phoneme.batch_size=4096",
    "emotion.batch_size=1024",
    f"trainer.accelerator={DEVICE.type}",
    f"cuda_graphs={DEVICE.type == 'cuda'}",  # `auto` would avoid them because of the timer
    "trainer.devices=1",
    "trainer.max_epochs=1",
    "trainer.limit_val_batches=1",
    "trainer.enable_progress_bar=false",
)


class Case(NamedTuple):
    hidden: list[int]
    dropout: float
    cpu_step_count: int


CASES = (
    Case([2000, 1000, 1000], 0.5, 8),
    Case([512, 512, 512], 0.5, 24),
    Case([256, 256, 256], 0.5, 40),
    Case([700, 300], 0.1, 24),
    Case([128, 128, 128, 128], 0, 40),
)


class StepTimer(Callback):
    """Times `step_count` steps after the warm-up, and synchronizes a GPU only at both ends."""

    def __init__(self, step_count: int) -> None:
        self.step_count, self.total_steps = step_count, WARMUP_STEPS + step_count
        self._finished_steps = 0
        self._timestamps: list[float] = []

    def record_step(self) -> None:
        self._finished_steps += 1
        if self._finished_steps in (WARMUP_STEPS, self.total_steps):
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self._timestamps.append(time.perf_counter())

    def on_train_batch_end(self, *args: Any) -> None:
        self.record_step()

    @property
    def seconds_per_step(self) -> float:
        start, end = self._timestamps
        return (end - start) / self.step_count


def run_mtlspeech(tasks: Sequence[Task], config: TrainConfig, timer: StepTimer) -> None:
    keep_freed_memory()  # as every command does
    card = build_model_card(tasks, config)
    network = Network(card, card.networks[0])
    with TemporaryDirectory() as checkpoint_directory:
        fit = Fit(
            network, tasks, timer.total_steps, config, Path(checkpoint_directory), [], [timer]
        )
        # This diagnostic is no part of the update, and the baselines do not compute it.
        callbacks = fit.trainer.callbacks
        fit.trainer.callbacks = [c for c in callbacks if not isinstance(c, GradientCosines)]
        fit.train_network()


def run_stock_lightning(tasks: Sequence[Task], config: TrainConfig, timer: StepTimer) -> None:
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=1,
        callbacks=[timer],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = build_stock_loaders(tasks, config, timer.total_steps)
    trainer.fit(StockModule(build_paper_network(tasks, config)), loaders)


def run_plain_loop(tasks: Sequence[Task], config: TrainConfig, timer: StepTimer) -> None:
    steps = iterate_plain_steps(build_paper_network(tasks, config), tasks, config, DEVICE.type)
    for _ in islice(steps, timer.total_steps):
        timer.record_step()


def run_matmuls(
    tasks: Sequence[Task],
    config: TrainConfig,
    timer: StepTimer,
    linear: Callable[[Tensor, Tensor], Tensor] = torch.nn.functional.linear,
) -> None:
    """Run only the dense matrix products of each layer's forward and backward pass."""
    keep_freed_memory()
    layers = [operands for task in tasks for operands in _generate_operands(task, config)]
    for _ in range(timer.total_steps):
        for inputs, weight, output_gradient in layers:
            leaves = [tensor for tensor in (inputs, weight) if tensor.requires_grad]
            torch.autograd.grad(linear(inputs, weight), leaves, output_gradient)
        timer.record_step()


def _generate_operands(task: Task, config: TrainConfig) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield a random input, weight and output gradient for each layer."""
    widths = [config.feat.frame_size, *config.net.hidden, len(task.task_type.classes)]
    batch_size = config.tasks[task.name].batch_size
    for index, (input_size, output_size) in enumerate(pairwise(widths)):
        yield (
            torch.randn(batch_size, input_size, device=DEVICE, requires_grad=index > 0),
            torch.randn(output_size, input_size, device=DEVICE, requires_grad=True),
            torch.randn(batch_size, output_size, device=DEVICE),
        )


class Implementation(NamedTuple):
    run_steps: Callable[[Sequence[Task], TrainConfig, StepTimer], None]
    overrides: Sequence[str] = ("trainer.precision=32-true",)


def list_implementations() -> dict[str, Implementation]:
    """Return those that this device supports, by name."""
    implementations = {
        "ours": Implementation(run_mtlspeech),
        "stock": Implementation(run_stock_lightning),
        "plain loop": Implementation(run_plain_loop),
        "matmuls, default": Implementation(run_matmuls),
    }
    if DEVICE.type == "cpu":
        run_onednn_matmuls = partial(run_matmuls, linear=onednn_linear)
        implementations["matmuls, oneDNN"] = Implementation(run_onednn_matmuls)
    if (precision := select_fastest_precision(DEVICE.type)) != "32-true":
        overrides = [f"trainer.precision={precision}"]
        implementations["ours, bfloat16"] = Implementation(run_mtlspeech, overrides)
    return implementations


def measure_step(implementation: Implementation, case: Case) -> float:
    """Return the mean seconds per step."""
    warnings.simplefilter("ignore")
    case_overrides = f"net.hidden={case.hidden}", f"dropout={case.dropout}"
    config, tasks = prepare_job([*COMMON_OVERRIDES, *case_overrides, *implementation.overrides])
    timer = StepTimer(GPU_STEP_COUNT if DEVICE.type == "cuda" else case.cpu_step_count)
    with isolate_process_state(DEVICE):
        implementation.run_steps(tasks, config, timer)
    return timer.seconds_per_step


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    implementations, durations = list_implementations(), defaultdict(list)
    schedule = list(product(range(REPEAT_COUNT), enumerate(CASES), implementations))
    for _, (index, case), name in iterate_with_progress(schedule, len(schedule), "timing"):
        seconds = call_in_new_process(measure_step, implementations[name], case)
        durations[index, name].append(seconds)

    medians = {
        name: np.array([median(durations[index, name]) for index in range(len(CASES))])
        for name in implementations
    }
    table = build_table()
    table.add_column("hidden layers")
    for case in CASES:
        table.add_column("\n".join(map(str, case.hidden)), justify="right")
    table.add_row("dropout", *(str(case.dropout) for case in CASES))
    for name, seconds in medians.items():
        table.add_row(name, *(f"{milliseconds:.1f}" for milliseconds in 1000 * seconds))
    for baseline in BASELINE_NAMES:
        variants = [seconds for name, seconds in medians.items() if name.startswith(baseline)]
        ratios = np.min(variants, axis=0) / medians["ours"]
        table.add_row(f"{baseline} / ours", *(f"{ratio:.2f}" for ratio in ratios))
    stdout.print(describe_hardware())
    if DEVICE.type == "cuda":
        stdout.print(f"An epoch at TIMIT's size has {GPU_STEP_COUNT} steps.")
    else:
        backend = "oneDNN, or sparse if most activations are zero" if is_amd() else "the default"
        stdout.print(f"Our matrix products on this processor: {backend}")
    stdout.print(f"Milliseconds per step, median of {REPEAT_COUNT} runs:", table)


if __name__ == "__main__":
    main()
