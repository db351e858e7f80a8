"""Training and prediction on a GPU, on synthetic speech and with no download."""

import argparse
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch
from rich.table import Table

from benchmarks.features import build_random_whisper_small
from benchmarks.inputs import (
    get_synthetic_overrides,
    replicate_corpora,
    synthesize_speech,
    write_corpora,
)
from benchmarks.measurement import describe_hardware, measure_command
from benchmarks.training import (
    CASES,
    REPEAT_COUNT,
    Implementation,
    StepTimer,
    measure_step,
    run_mtlspeech,
    run_plain_loop,
    run_stock_lightning,
)
from mtlspeech import Recognizer, train_model
from mtlspeech.config import TrainConfig
from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.tasks.data import Task
from mtlspeech.utils.console import build_table, split_overrides, stdout
from mtlspeech.utils.devices import set_float32_precision

# A 22nd of TIMIT's speakers and of IEMOCAP's turns. Hard links give the full size.
SPEAKER_COUNTS, COPY_COUNT = (21, 2, 1, 0), 22
TURN_COUNTS = {"ang": 50, "exc": 75, "neu": 78, "sad": 49}
JOB_EPOCHS = 30
CLIP_COUNT, CLIP_SECONDS = 1800, (2, 10)


def run_plain_loop_with_tf32(tasks: Sequence[Task], config: TrainConfig, timer: StepTimer) -> None:
    with set_float32_precision("tf32"):
        run_plain_loop(tasks, config, timer)


STEP_IMPLEMENTATIONS = {
    "ours": Implementation(run_mtlspeech, []),
    "ours, trainer.precision=bf16-mixed": Implementation(
        run_mtlspeech, ["trainer.precision=bf16-mixed"]
    ),
    "ours, trainer.precision=32-true": Implementation(run_mtlspeech),
    "ours, cuda_graphs=false": Implementation(run_mtlspeech, ["cuda_graphs=false"]),
    "plain loop": Implementation(run_plain_loop),
    "plain loop, TF32": Implementation(run_plain_loop_with_tf32),
}


def tabulate_steps() -> Table:
    """Time a step at the default widths. Stock Lightning is slow, so it runs once."""
    durations = defaultdict(list)
    for _, (name, implementation) in product(range(REPEAT_COUNT), STEP_IMPLEMENTATIONS.items()):
        durations[name].append(measure_step(implementation, CASES[0]))
    durations["stock Lightning"].append(measure_step(Implementation(run_stock_lightning), CASES[0]))
    table = _build_table("training step", "ms", "/ ours")
    for name, seconds in durations.items():
        ratio = median(seconds) / median(durations["ours"])
        table.add_row(name, f"{1000 * median(seconds):.2f}", f"{ratio:.1f}")
    return table


def tabulate_jobs(directory: Path) -> Table:
    """Time the command at the size of TIMIT and IEMOCAP, including startup."""
    replicate_corpora(directory / "small", directory / "full", COPY_COUNT)
    overrides = [*get_synthetic_overrides(directory / "full"), "patience=null", "cuda_graphs=true"]
    table = _build_table(f"{JOB_EPOCHS}-epoch job", "total, s", "epoch, s", "epochs / total")
    for name in ("empty cache", "cached features"):
        run_directory = directory / name.replace(" ", "-")
        arguments = f"trainer.max_epochs={JOB_EPOCHS}", f"hydra.run.dir={run_directory}"
        seconds = measure_command("-m", "mtlspeech.train", *overrides, *arguments).seconds
        log = (run_directory / "train.log").read_text("utf-8")
        times = list(map(datetime.fromisoformat, re.findall(r"\[(.{23})\].* epoch \d", log)))
        epoch_seconds = (times[-1] - times[0]).total_seconds() / (JOB_EPOCHS - 1)
        share = JOB_EPOCHS * epoch_seconds / seconds
        table.add_row(name, f"{seconds:.1f}", f"{epoch_seconds:.2f}", f"{share:.0%}")
    return table


def tabulate_prediction(directory: Path) -> Table:
    """Time `Recognizer.each` from files to phones and emotions, but not loading the model."""
    speech, generator = synthesize_speech(directory), np.random.default_rng(0)
    lengths = (generator.uniform(*CLIP_SECONDS, CLIP_COUNT) * SAMPLE_RATE).astype(int)
    paths = [directory / f"{index}.wav" for index in range(CLIP_COUNT)]
    for path, length in zip(paths, lengths, strict=True):
        start = generator.integers(len(speech) - length)
        soundfile.write(path, speech[start : start + length], SAMPLE_RATE)
    build_random_whisper_small(directory / "encoder")
    recipes = {
        "pretrained": {"experiment": "pretrained", "feat.model": directory / "encoder"},
        "scratch": {"experiment": "scratch"},
    }
    common = split_overrides(get_synthetic_overrides(directory / "small"))
    table = _build_table("prediction, times real time", "first pass", "second pass")
    for name, config in recipes.items():
        train_model(common | config | {"trainer.max_epochs": 3}, directory / name)
        recognizer, speeds = Recognizer.load(directory / name), []
        for _ in range(2):
            start_time = time.perf_counter()
            audio_seconds = sum(recognition.duration for recognition in recognizer.each(paths))
            speeds.append(audio_seconds / (time.perf_counter() - start_time))
        table.add_row(name, *(f"{speed:,.0f}" for speed in speeds))
    return table


def _build_table(*headings: str) -> Table:
    table = build_table()
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["MTLSPEECH_CACHE"] = str(directory / "cache")
        write_corpora(directory / "small", SPEAKER_COUNTS, TURN_COUNTS)
        tables = [tabulate_steps(), tabulate_jobs(directory), tabulate_prediction(directory)]
    stdout.print(describe_hardware())
    for table in tables:
        stdout.print("", table)


if __name__ == "__main__":
    main()
