"""Stopping a command and all its processes on SIGINT or SIGTERM."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
PARENT_POLL_SECONDS = 0.5


class Stopped(BaseException):
    """A stop signal. It is no `KeyboardInterrupt`, which Lightning turns into exit status 1."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Terminate the child processes and raise `Stopped` on SIGINT or SIGTERM.

    Nothing needs saving first: files are written atomically, and a fit resumes from a checkpoint.
    """

    def handle_signal(signal_number: int, _frame: object) -> None:
        for child in multiprocessing.active_children():
            child.terminate()
        raise Stopped(signal_number)

    def resend_signal(unraisable: "sys.UnraisableHookArgs") -> None:
        # Python discards an exception raised in a finalizer, as during garbage collection.
        if isinstance(error := unraisable.exc_value, Stopped):
            threading.Timer(0.01, os.kill, (os.getpid(), error.signal_number)).start()
        else:
            previous_hook(unraisable)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) in DEFAULT_HANDLERS
    }
    previous_hook, sys.unraisablehook = sys.unraisablehook, resend_signal
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@cache
def exit_with_parent(parent_pid: int) -> None:
    """End a launcher's worker when its parent is killed, so that it releases its directory lock."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    if os.getppid() == parent_pid:
        threading.Thread(target=poll_parent, daemon=True).start()
