"""Checkpoints from which an interrupted fit continues exactly."""

import copy
import io
import signal
import threading
import time
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from mtlspeech.errors import InputError
from mtlspeech.runs.directory import LAST_SUFFIX
from mtlspeech.utils.devices import seed_generators
from mtlspeech.utils.storage import open_atomic

GPU_INTERVAL_SECONDS = 30  # writing a checkpoint can take longer than an epoch on a GPU


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes each file atomically, which Lightning's move from the temporary directory is not.

    Within `interval_seconds` of the last write, checkpoints stay in memory until the fit ends.
    """

    def __init__(self, interval_seconds: float = 0) -> None:
        self.interval_seconds, self._write_time = interval_seconds, time.monotonic()
        self._pending: dict[Path, dict[str, Any]] = {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        has_elapsed = time.monotonic() - self._write_time >= self.interval_seconds
        # An epoch's best checkpoint waits for its last one, so that the two files agree.
        is_due = has_elapsed and (not self.interval_seconds or str(path).endswith(LAST_SUFFIX))
        self._pending.pop(Path(path), None)  # files are written in the order of their epochs
        self._pending[Path(path)] = checkpoint if is_due else copy.deepcopy(checkpoint)
        if is_due:
            self._write_pending()

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, UnpicklingError) as error:
            raise InputError(f"{path}: damaged; delete its directory to train again") from error
        return checkpoint

    def teardown(self) -> None:
        self.interval_seconds = 0  # `ddp_spawn` saves the weights for its parent after this
        self._write_pending()

    def _write_pending(self) -> None:
        pending, self._pending = self._pending, {}
        for path, checkpoint in pending.items():
            content = io.BytesIO()  # torch would hide a full disk behind an error of its own
            torch.save(checkpoint, content)
            if not path.exists():
                _check_loadable(path, content)
            with open_atomic(path) as file:
                file.write(content.getbuffer())
        self._write_time = time.monotonic()


def _check_loadable(path: Path, content: io.BytesIO) -> None:
    """Reject now what `weights_only` loading would reject after the last epoch."""
    content.seek(0)
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(content):
        raise InputError(
            f"{path}: contains {min(names)}; the state_dict of a callback or a loss should hold "
            "only tensors, numbers, strings and collections of them"
        )


class Checkpoints(Checkpoint):
    """Saves the best epoch's weights, and the complete state after each epoch.

    Lightning calls a `Checkpoint` last, when a user's `EarlyStopping` has updated its state.
    """

    def __init__(
        self, directory: Path, name: str, early_stopping: EarlyStopping, seed: int
    ) -> None:
        self.best_path = directory / f"{name}-best.ckpt"
        self.last_path = directory / f"{name}{LAST_SUFFIX}"
        self.early_stopping, self.seed = early_stopping, seed
        self.epochs = self.best_epoch = 0
        self.has_stopped = False

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("epochs", "best_epoch", "has_stopped")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.has_stopped  # Lightning does not restore this
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Remove Lightning's handler: it exits with status 0, hangs DDP and stops requeueing."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:  # an epoch's dropout then does not depend on the previous epochs
            entropy = [self.seed, trainer.current_epoch, trainer.global_rank]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            seed_generators(seed, pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and self.early_stopping.wait_count == 0:
            self.best_epoch = trainer.current_epoch + 1
            # Averaged weights come from a callback, which `weights_only` would skip.
            has_average = bool(pl_module.config.weight_averaging)  # type: ignore[union-attr]
            trainer.save_checkpoint(self.best_path, weights_only=not has_average)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epochs, self.has_stopped = self.epochs + 1, trainer.should_stop
        trainer.save_checkpoint(self.last_path, weights_only=False)
