"""Lightning's Trainer: on one device, perhaps with CUDA graphs, or with DDP on several."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from torch.multiprocessing.spawn import ProcessRaisedException

from mtlspeech.config import TrainerConfig
from mtlspeech.errors import InputError
from mtlspeech.training.callbacks import Float32Precision, GradientCosines
from mtlspeech.training.checkpoints import GPU_INTERVAL_SECONDS, AtomicCheckpointIO
from mtlspeech.training.cuda_graphs import CudaGraphStrategy
from mtlspeech.utils.runtime import keep_freed_memory

LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric")
LIGHTNING_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT")
# Each flag is true only with such a callback, so that Lightning never adds its default one.
OPTIONAL_CALLBACKS = {
    "enable_checkpointing": Checkpoint,
    "enable_model_summary": ModelSummary,
    "enable_progress_bar": ProgressBar,
}


def build_trainer(
    config: TrainerConfig,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    has_unused_parameters: bool,
    cuda_graphs: bool | str,
    graph_obstacles: Sequence[str],
) -> Trainer:
    """`graph_obstacles` names the settings with which a step cannot be captured."""
    options = config.lightning_options | {"logger": list(loggers), "use_distributed_sampler": False}
    for flag, callback_class in OPTIONAL_CALLBACKS.items():
        options[flag] = any(isinstance(callback, callback_class) for callback in callbacks)
    if config.precision == "auto":
        options["precision"] = select_fastest_precision(config.accelerator)
    cluster: ClusterEnvironment = LightningEnvironment()
    probe = _instantiate_trainer(options | {"plugins": [cluster]})  # resolves `auto` and lists
    device, device_count = probe.strategy.root_device, probe.num_devices * probe.num_nodes

    cosines = GradientCosines()
    callbacks = [cosines, *callbacks]
    obstacles = [*graph_obstacles, *_list_trainer_obstacles(probe, options)]
    if cuda_graphs is True and obstacles:
        raise InputError(f"cuda_graphs=true: cannot capture a step with {obstacles[0]}; use auto")
    if cuda_graphs and not obstacles:
        options["strategy"] = CudaGraphStrategy(device, lambda: cosines.is_measuring)
    elif device_count > 1:
        if "strategy" in options:
            raise InputError(
                f"trainer.strategy={options['strategy']}: cannot be set for {device_count} "
                "devices, which use DDP"
            )
        cluster = _detect_cluster()
        # Lightning's other way to start processes would run the complete sweep again in each.
        method = "ddp" if cluster.creates_processes_externally else "ddp_spawn"
        if method == "ddp_spawn":
            _check_main_guard(device_count)
        options["strategy"] = f"{method}_find_unused_parameters_{has_unused_parameters}".lower()
        callbacks.insert(0, _SpawnedProcessSetup())
    is_cuda = device.type == "cuda"
    if is_cuda:
        is_strict = config.precision in (32, "32", "32-true")
        callbacks.append(Float32Precision("ieee" if is_strict else "tf32"))
    # A user's `ModelCheckpoint` expects its files to exist at once.
    can_defer = is_cuda and sum(isinstance(callback, Checkpoint) for callback in callbacks) == 1
    interval = GPU_INTERVAL_SECONDS if can_defer else 0
    plugins = [AtomicCheckpointIO(interval), cluster]
    return _instantiate_trainer(options | {"callbacks": callbacks, "plugins": plugins})


def select_fastest_precision(accelerator: str | None) -> str:
    """Return bfloat16 only where the hardware has it, as emulation is many times slower."""
    if accelerator != "cpu" and torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return "bf16-mixed" if is_native else "32-true"


def _list_trainer_obstacles(probe: Trainer, options: dict[str, Any]) -> list[str]:
    device, device_count = probe.strategy.root_device, probe.num_devices * probe.num_nodes
    conditions = {
        f"the device {device.type}": device.type != "cuda",
        f"{device_count} devices": device_count > 1,
        "trainer.precision=16-mixed": probe.precision == "16-mixed",  # its scaler reads the GPU
        "trainer.strategy": "strategy" in options,
        "trainer.detect_anomaly": bool(options.get("detect_anomaly")),
    }
    return [obstacle for obstacle, is_present in conditions.items() if is_present]


def _check_main_guard(device_count: int) -> None:
    """A spawned process imports the script again. If that trains, the parent waits forever."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.is_file() and script.stem != "__main__" and b"__main__" not in script.read_bytes():
        raise InputError(
            f"{script}: with {device_count} devices, call train_model under "
            '`if __name__ == "__main__":`'
        )


def _detect_cluster() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return SLURMEnvironment(auto_requeue=False)  # submitit requeues
    return LightningEnvironment()


def _instantiate_trainer(options: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {str(error).splitlines()[0]}") from error


def _suppress_lightning_logs() -> None:
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    # A batch is one gather, so workers would only slow it; curves are logged by epoch.
    warnings.filterwarnings("ignore", ".*(does not have many workers|logging interval)")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch
    warnings.filterwarnings("ignore", ".*sync_dist=True")  # all processes log the same scores


def _configure_spawned_process() -> "_SpawnedProcessSetup":
    _suppress_lightning_logs()
    keep_freed_memory()
    return _SpawnedProcessSetup()


class _SpawnedProcessSetup(Callback):
    """Configures a process that DDP has spawned, as soon as it is unpickled there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _configure_spawned_process, ()


@contextmanager
def isolate_process_state(device: torch.device) -> Iterator[None]:
    """Suppress Lightning's banners, and restore the global settings that a fit changes."""
    cudnn = torch.backends.cudnn
    gpu_indices = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(torch.random.fork_rng(gpu_indices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if gpu_indices:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(_set_determinism, torch.get_deterministic_debug_mode())
        for name in LIGHTNING_VARIABLES:
            stack.callback(_set_environment_variable, name, os.environ.get(name))
        for logger in map(logging.getLogger, LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
        if threading.current_thread() is threading.main_thread():
            # After a SIGINT, Lightning would ignore that signal for the rest of the process.
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        _suppress_lightning_logs()
        yield


def _set_determinism(mode: int) -> None:
    if mode != torch.get_deterministic_debug_mode():
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _set_environment_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


@contextmanager
def translate_lightning_errors() -> Iterator[None]:
    """Raise a short `InputError` for a bad setting, and `KeyboardInterrupt` for Ctrl-C."""
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    except MisconfigurationException as error:
        raise InputError(f"trainer: {error}") from error
    except ProcessRaisedException as error:
        logging.getLogger("mtlspeech").error("%s", error)
        last_line = str(error).strip().splitlines()[-1]
        raise InputError(last_line.removeprefix("mtlspeech.errors.InputError: ")) from error
