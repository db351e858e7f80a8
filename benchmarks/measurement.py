"""Measurements in new processes, and a description of the hardware.

This file is also the launcher of `measure_command`, so it imports other packages only on demand.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident set size."""


def measure_command(*arguments: object) -> Cost:
    """Return the cost of `python ARGUMENTS`, including startup. Requires Linux or macOS."""
    # A child's peak memory starts at its parent's, so the parent must be a small process.
    launcher = [sys.executable, __file__, *map(str, arguments)]
    process = subprocess.run(launcher, capture_output=True)
    if process.returncode:
        sys.exit(process.stderr.decode())
    return Cost(*json.loads(process.stdout))


def call_in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` without the allocator settings, threads and imports of this process."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_hardware() -> str:
    import torch

    from mtlspeech.kernels import get_processor_name
    from mtlspeech.training.trainer import select_fastest_precision

    bfloat16 = "without" if select_fastest_precision("cpu") == "32-true" else "with"
    parts = [f"{get_processor_name()} {bfloat16} bfloat16", f"{torch.get_num_threads()} threads"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    return ", ".join([*parts, f"torch {torch.__version__}"])


def main() -> None:
    import resource  # not on Windows

    start = time.perf_counter()
    subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps(Cost(seconds, peak_bytes / 1e6)))


if __name__ == "__main__":
    main()
