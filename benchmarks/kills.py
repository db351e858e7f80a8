"""Crash recovery: kill a sweep 20 times with SIGKILL, and compare it with an uninterrupted one.

Five kills occur while the feature cache is written, five while a checkpoint is written, and ten
after a random delay. After each kill, every file in the sweep directory must be readable.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml
from safetensors.torch import load_file

from mtlspeech.features.cache import VALUES_FILE
from mtlspeech.utils.console import stdout

SWEEP_OVERRIDES = ["net=sref3,wsprop3", "feat=mspec,mfcc", "seed=0,1", "trainer.max_epochs=12"]
TRIGGERS = ["cache write"] * 5 + ["random delay", "checkpoint write", "random delay"] * 5
PARTIAL_FILE_PATTERNS = {
    "cache write": f"cache/frames/.*.partial/{VALUES_FILE}",
    "checkpoint write": "sweep/*/checkpoints/.*.partial",
}
POLL_INTERVAL_SECONDS = 0.0005
COMPARED_SUFFIXES = (".json", ".csv", ".safetensors")
# Each raises an error for a truncated file.
PARSERS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".yaml": lambda path: len(yaml.safe_load(path.read_bytes())),
    ".csv": lambda path: list(zip(*csv.reader(path.read_text("utf-8").splitlines()), strict=True)),
    ".ckpt": lambda path: torch.load(path, weights_only=True),
    ".safetensors": load_file,
}


def start_sweep(directory: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "mtlspeech.train", "-m", *SWEEP_OVERRIDES]
    return subprocess.Popen(
        [*command, f"hydra.sweep.dir={directory / 'sweep'}"],
        env=os.environ | {"MTLSPEECH_CACHE": str(directory / "cache")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def has_newer_file(directory: Path, pattern: str, timestamp: float) -> bool:
    try:
        return any(path.stat().st_mtime > timestamp for path in directory.glob(pattern))
    except FileNotFoundError:  # renamed between `glob` and `stat`
        return False


def start_and_kill_sweep(directory: Path, trigger: str, generator: random.Random) -> None:
    process, start_time = start_sweep(directory), time.time()
    if pattern := PARTIAL_FILE_PATTERNS.get(trigger):
        while process.poll() is None and not has_newer_file(directory, pattern, start_time):
            time.sleep(POLL_INTERVAL_SECONDS)
    else:
        time.sleep(generator.uniform(3, 10))
    if trigger == "cache write":
        time.sleep(generator.uniform(0, 0.05))
    if process.poll() is not None:
        sys.exit(f"the sweep exited with status {process.returncode} before the {trigger} trigger")
    process.kill()
    process.wait()


def check_files(directory: Path) -> None:
    for suffix, parse_file in PARSERS.items():
        for path in directory.glob(f"sweep/**/*{suffix}"):
            parse_file(path)


def read_outputs(directory: Path) -> dict[Path, bytes]:
    """Return the files that must be reproducible. `outcome.json` identifies the invocation."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.glob("sweep/**/*.*")
        if path.suffix in COMPARED_SUFFIXES and path.name != "outcome.json"
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    generator = random.Random(0)
    with TemporaryDirectory() as root:
        killed_directory, reference_directory = Path(root, "killed"), Path(root, "reference")
        for trigger in TRIGGERS:
            start_and_kill_sweep(killed_directory, trigger, generator)
            check_files(killed_directory)
        finished_count = len(list(killed_directory.rglob("results.json")))
        for directory in (killed_directory, reference_directory):
            if status := start_sweep(directory).wait():
                sys.exit(f"the {directory.name} sweep exited with status {status}")
        expected, actual = read_outputs(reference_directory), read_outputs(killed_directory)
        partial_count = len(list(killed_directory.rglob("*.partial")))
    identical_count = sum(actual.get(path) == content for path, content in expected.items())
    stdout.print(f"Kills by trigger: {dict(Counter(TRIGGERS))}")
    stdout.print(f"Jobs finished before the last kill: {finished_count}")
    stdout.print(f"Identical files: {identical_count} of {len(expected)}")
    stdout.print(f"Remaining partial files: {partial_count}")
    sys.exit(actual != expected or partial_count > 0)


if __name__ == "__main__":
    main()
