import csv
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import hydra
import numpy as np
import pytest
import soundfile
from lightning.pytorch import Callback

from mtlspeech.__main__ import import_command
from mtlspeech.cli.compose import read_config
from mtlspeech.cli.overrides import CONFIG_DIRECTORY, normalize_override
from mtlspeech.features.frames import Resolution
from mtlspeech.features.spectral import SpectralFrontend
from mtlspeech.models.network import Network
from mtlspeech.training.preparation import prepare_tasks
from mtlspeech.training.run import build_model_card

MSPEC = SpectralFrontend(name="mspec", bands=42, window="hann", log_floor=1e-8, delta_frames=2)
MFCC = MSPEC.model_copy(update={"name": "mfcc"})
PHONE_FRAMES = Resolution(window_ms=25, hop_ms=10)
EMOTION_FRAMES = Resolution(window_ms=100, hop_ms=40)


def generate_noise(seconds, seed=0, rate=16_000):
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate)).astype(np.float32)


def write_audio(path, samples=None, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_noise(0.3) if samples is None else samples, rate, **options)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_run_files(directory):
    """Return the contents by relative path, except for logs, checkpoints and the command line."""
    paths = (p for p in directory.rglob("*") if p.suffix in (".csv", ".json", ".safetensors"))
    return {p.relative_to(directory): p.read_bytes() for p in paths if p.name != "outcome.json"}


def format_overrides(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def compose_config(overrides):
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        arguments = list(map(normalize_override, format_overrides(overrides)))
        return read_config(hydra.compose("train", arguments), overrides)[0]


def prepare_training(overrides):
    """Return the config, the tasks, and the first network with fresh weights."""
    config = compose_config(overrides)
    tasks = prepare_tasks(config, {})
    card = build_model_card(tasks, config)
    return config, tasks, Network(card, card.networks[0])


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(name, *arguments):
    """Run a command in this process, which saves importing Lightning for each test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", [name, *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_info,
    ):
        sys.exit(import_command(name).main())
    return CommandResult(exit_info.value.code or 0, out.getvalue(), err.getvalue())


def run_train(output_directory, overrides, *flags):
    key = "hydra.sweep.dir" if "-m" in flags else "hydra.run.dir"
    return run_command("train", *flags, *format_overrides(overrides | {key: output_directory}))


def train_successfully(run_directory, overrides):
    """Run a job that must succeed, and return its `results.json`."""
    result = run_train(run_directory, overrides)
    assert result.status == 0, result.err
    return read_json(run_directory / "results.json")


class Interrupter(Callback):
    """Acts as Ctrl-C after the first step of `epoch`, which counts from zero."""

    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == self.epoch:
            raise KeyboardInterrupt


def format_textgrid(short=False, **tiers):
    """Return interval tiers in Praat's long or short text format, without using praatio."""
    end = max(intervals[-1][1] for intervals in tiers.values())
    lines = ["xmin = 0", f"xmax = {end}", "tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, intervals) in enumerate(tiers.items(), start=1):
        lines += [f"item [{number}]:", 'class = "IntervalTier"', f'name = "{name}"', "xmin = 0"]
        lines += [f"xmax = {intervals[-1][1]}", f"intervals: size = {len(intervals)}"]
        for n, (start, stop, label) in enumerate(intervals, start=1):
            lines += [f"intervals [{n}]:", f"xmin = {start}", f"xmax = {stop}", f'text = "{label}"']
    if short:
        lines = [line.split(" ")[-1] for line in lines if not line.endswith("]:")]
    return "\n".join(['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *lines, ""])
