"""Process settings for the commands, batching, and thread pools."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Barrier
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MAX_HEAP_BLOCK_BYTES = 32 << 20  # the largest threshold that every glibc accepts
MAX_RETAINED_BYTES = 1 << 30
GC_THRESHOLD = 200_000
MAX_WORKERS = 4  # each holds one batch in memory


def raise_gc_threshold() -> None:
    """Stop the collector from scanning torch's objects during import and at exit. Commands only."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)


@cache
def freeze_gc_once() -> None:
    """Exempt existing objects, mostly modules and corpora, from collection. Commands only.

    A second call does nothing, because frozen garbage is never freed.
    """
    gc.freeze()


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system. Irreversible, so commands only.

    At medium layer widths, the page faults of each step's activations can take as long as its
    matrix products.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)


def iterate_batches(
    items: Iterable[Item], get_size: Callable[[Item], float], min_size: float
) -> Iterator[list[Item]]:
    """Yield consecutive batches. Each ends as soon as its items' sizes sum to `min_size`."""
    batch, batch_size = [], 0.0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= min_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


def get_worker_count() -> int:
    """Return the size for a thread pool. It follows torch's thread count if torch is imported."""
    torch = sys.modules.get("torch")
    thread_count: int = torch.get_num_threads() if torch else os.cpu_count() or 1
    return min(thread_count, MAX_WORKERS)


def map_items_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order, reading at most two items ahead for each worker."""
    futures: deque[Future[Result]] = deque()
    with _start_torch_workers() as (pool, worker_count):
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > 2 * worker_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


@contextmanager
def _start_torch_workers() -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """Yield a pool whose workers divide the caller's torch threads among them, and its size."""
    import torch

    thread_count, worker_count = torch.get_num_threads(), get_worker_count()
    pool, barrier = ThreadPoolExecutor(worker_count), Barrier(worker_count)

    def configure_worker(_: int) -> None:
        torch.get_num_threads()  # torch's lazy initialization would otherwise undo the next line
        torch.set_num_threads(thread_count // worker_count)
        barrier.wait()  # so that each worker runs this once

    try:
        try:
            list(pool.map(configure_worker, range(worker_count)))
        finally:
            barrier.abort()
            torch.set_num_threads(thread_count)  # the latest value is the default for new threads
        yield pool, worker_count
    finally:
        pool.shutdown(cancel_futures=True)
