"""Device selection, transfers, random generators, and a GPU's float32 precision."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch

from mtlspeech.errors import InputError

CPU = torch.device("cpu")
_GPU_LOCK = threading.RLock()


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device for `cpu`, `cuda`, `cuda:N` or `auto`, which prefers a GPU."""
    gpu_count = 0 if str(name) == "cpu" else torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpu_count and torch.cuda.is_available() else "cpu"
    choices = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{n}" for n in range(gpu_count))]
    if str(name) not in choices:
        raise InputError(f"device={name}: should be one of auto, {', '.join(choices)}")
    # Each thread has its own current device, so `cuda` alone could mean two.
    return torch.device(torch.cuda.current_device() if str(name) == "cuda" else name)


@contextmanager
def set_float32_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Set how a GPU multiplies float32 tensors. cuDNN's default is TF32, with 10 mantissa bits."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as stack:
        # torch has two interfaces, and its older getters raise unless both agree.
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        cudnn.allow_tf32 = precision == "tf32"
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the global generators, including Python's and numpy's, which a custom trunk may use."""
    random.seed(seed)
    np.random.seed(seed)
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


@lru_cache(256)
def get_constant(values: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    """Return `values` as a tensor that is copied once, as a CUDA graph cannot copy from a CPU."""
    return torch.tensor(values, device=device)


def move_to_cpu(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copy tensors that differ only in their first dimension to the CPU, in one transfer."""
    if not tensors or tensors[0].is_cpu:
        return tensors
    return torch.cat(list(tensors)).cpu().split_with_sizes([len(tensor) for tensor in tensors])


@contextmanager
def reserve_device(device: torch.device) -> Iterator[None]:
    """On a GPU, disable TF32 and admit one thread at a time, because that setting is global."""
    if device.type == "cpu":
        yield
    else:
        with _GPU_LOCK, set_float32_precision("ieee"):
            yield
