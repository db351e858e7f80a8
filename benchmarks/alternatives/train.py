"""A training script from audio files to scores: torchaudio, then stock Lightning or a plain loop.

Usage: `python -m benchmarks.alternatives.train {stock,plain} SCORES.json OVERRIDE...`, with the
overrides of `train`. The labels and splits come from mtlspeech, so that the scores are comparable.
"""

import copy
import json
import math
import sys
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.alternatives.paper import (
    INFERENCE_BATCH_FRAMES,
    Mspec,
    PaperNetwork,
    build_paper_network,
    iterate_plain_steps,
    load_normalized_frames,
    read_waveform,
)
from benchmarks.inputs import prepare_job
from mtlspeech.config import TrainConfig
from mtlspeech.corpora.corpus import Split, Utterance
from mtlspeech.features.base import Frontend
from mtlspeech.features.frames import Frames, Resolution
from mtlspeech.tasks.data import Task


def compute_torchaudio_features(
    utterances: Sequence[Utterance], frontend: Frontend, resolution: Resolution, *_: object
) -> tuple[Frames, dict]:
    """Replace `load_or_compute_features`, and keep the features in memory."""
    mspec = Mspec(resolution.window_ms, resolution.hop_ms)
    features = [mspec(read_waveform(utterance.audio)) for utterance in utterances]
    offsets = np.cumsum([0, *map(len, features)])
    return Frames(torch.cat(features).numpy(), offsets, frontend, resolution), {}


class Scorer:
    """Computes frame accuracy, or the unweighted accuracy of utterances, on one split."""

    def __init__(self, tasks: Sequence[Task], split: Split) -> None:
        self.tasks, self.split = tasks, split
        self.data = {task.name: load_normalized_frames(task, split) for task in tasks}

    @torch.no_grad()
    def compute_scores(self, network: PaperNetwork) -> dict[str, float]:
        network.eval()
        scores = {task.name: self._score_task(network, task) for task in self.tasks}
        network.train()
        return scores

    def _score_task(self, network: PaperNetwork, task: Task) -> float:
        frames, labels = self.data[task.name]
        batches = frames.split(INFERENCE_BATCH_FRAMES)
        posteriors = torch.cat([network(batch, task.name).softmax(dim=1) for batch in batches])
        if task.task_type.has_frame_targets:
            return (posteriors.argmax(dim=1) == labels).float().mean().item()
        frame_counts = [reference.frame_count for reference in task.splits[self.split].references]
        predictions = torch.stack([p.sum(dim=0).argmax() for p in posteriors.split(frame_counts)])
        labels = torch.stack([frame_labels[0] for frame_labels in labels.split(frame_counts)])
        return fmean(
            (predictions[labels == label] == label).float().mean() for label in labels.unique()
        )


class EarlyStopping:
    """Keeps the network of the epoch with the highest mean validation score."""

    def __init__(self, tasks: Sequence[Task], patience: int | None) -> None:
        self.scorer, self.patience = Scorer(tasks, "validation"), patience or math.inf
        self.scores: list[float] = []

    def validate_epoch(self, network: PaperNetwork) -> bool:
        """Return whether training should stop."""
        self.scores.append(fmean(self.scorer.compute_scores(network).values()))
        epochs_since_best = len(self.scores) - 1 - int(np.argmax(self.scores))
        if epochs_since_best == 0:
            self.best_network, self.best_time = copy.deepcopy(network), time.perf_counter()
        return epochs_since_best >= self.patience


def count_epoch_steps(tasks: Sequence[Task], config: TrainConfig) -> int:
    """Repeat the rule of `training.fit`, which would add Lightning's import to the plain loop."""
    batch_counts = (
        math.ceil(len(task.splits["train"].labelled_rows) / config.tasks[task.name].batch_size)
        for task in tasks
    )
    return max(config.min_epoch_batches, min(batch_counts))


def fit_stock_lightning(
    network: PaperNetwork, tasks: Sequence[Task], config: TrainConfig, stopping: EarlyStopping
) -> None:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from benchmarks.alternatives.stock import StockModule, build_stock_loaders

    def validate_epoch(trainer: Trainer, module: StockModule) -> None:
        trainer.should_stop = stopping.validate_epoch(module.network)

    trainer = Trainer(
        accelerator="cpu",
        max_epochs=config.trainer.max_epochs,
        callbacks=LambdaCallback(on_train_epoch_end=validate_epoch),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loaders = build_stock_loaders(tasks, config, count_epoch_steps(tasks, config))
    trainer.fit(StockModule(network), loaders)


def fit_plain_loop(
    network: PaperNetwork, tasks: Sequence[Task], config: TrainConfig, stopping: EarlyStopping
) -> None:
    steps = iterate_plain_steps(network, tasks, config, "cpu")
    for _ in range(config.trainer.max_epochs):
        list(islice(steps, count_epoch_steps(tasks, config)))
        if stopping.validate_epoch(network):
            break


def main() -> None:
    loop_name, output_path, *overrides = sys.argv[1:]
    fit_network = {"stock": fit_stock_lightning, "plain": fit_plain_loop}[loop_name]
    with patch("mtlspeech.features.cache.load_or_compute_features", compute_torchaudio_features):
        config, tasks = prepare_job(overrides)
    torch.manual_seed(config.run_seed)
    stopping = EarlyStopping(tasks, config.patience)
    fit_network(build_paper_network(tasks, config), tasks, config, stopping)
    results = {
        "validation": [round(score, 4) for score in stopping.scores],
        "seconds_after_best": time.perf_counter() - stopping.best_time,
        "test": Scorer(tasks, "test").compute_scores(stopping.best_network),
    }
    Path(output_path).write_text(json.dumps(results), "utf-8")


if __name__ == "__main__":
    main()
