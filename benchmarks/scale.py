"""Time and memory of two epochs from audio files, at 1 and 10 times the size of TIMIT and IEMOCAP.

Requires Linux and 13 GB in the given directory, where the corpora are kept for later runs.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.inputs import get_synthetic_overrides, replicate_corpora, write_corpora
from benchmarks.measurement import describe_hardware
from mtlspeech.features.cache import VALUES_FILE
from mtlspeech.utils.console import build_table, stdout

# Copies of the corpora, and hidden layers. In a narrow network, batching is more of a step's time.
CASES = ((1, "[2000,1000,1000]"), (1, "[256,256,256]"), (10, "[256,256,256]"))
FRAME_BYTES = 126 * 4  # `mspec` in float32
POLL_INTERVAL_SECONDS = 0.05


def measure_training(corpora_directory: Path, hidden: str, work_directory: Path) -> dict[str, str]:
    """Train with an empty cache, and return a table column by row name."""
    run_directory, cache_directory = work_directory / "run", work_directory / "cache"
    overrides = [
        *get_synthetic_overrides(corpora_directory),
        f"net.hidden={hidden}",
        "trainer.max_epochs=2",
        f"cache_dir={cache_directory}",
        f"hydra.run.dir={run_directory}",
    ]
    start = time.perf_counter()
    peak_gigabytes = measure_peak_memory([sys.executable, "-m", "mtlspeech.train", *overrides])
    run_seconds = time.perf_counter() - start

    cache_bytes = sum(path.stat().st_size for path in cache_directory.rglob(VALUES_FILE))
    million_frames = cache_bytes / FRAME_BYTES / 1e6
    log = (run_directory / "train.log").read_text("utf-8")
    first_end, second_end = map(datetime.fromisoformat, re.findall(r"\[(.{23})\].* epoch \d", log))
    epoch_seconds = (second_end - first_end).total_seconds()
    tasks = json.loads((run_directory / "results.json").read_bytes())["tasks"]
    return {
        **{
            f"{name} utterances by split": "/".join(map(str, task["utterances"].values()))
            for name, task in tasks.items()
        },
        "million frames": f"{million_frames:.2f}",
        "complete run, seconds": f"{run_seconds:.0f}",
        "complete run, microseconds per frame": f"{run_seconds / million_frames:.1f}",
        "second epoch, seconds": f"{epoch_seconds:.1f}",
        "second epoch, microseconds per frame": f"{epoch_seconds / million_frames:.2f}",
        "peak resident memory, GB": f"{peak_gigabytes['VmHWM']:.2f}",
        "peak anonymous memory, GB": f"{peak_gigabytes['RssAnon']:.2f}",
    }


def measure_peak_memory(command: list[str]) -> dict[str, float]:
    """Run `command`, and return the maximum of its `VmHWM` and `RssAnon` in GB."""
    peaks = {"VmHWM": 0.0, "RssAnon": 0.0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text("utf-8")
            for name, kibibytes in re.findall(r"(VmHWM|RssAnon):\s+(\d+)", status):
                peaks[name] = max(peaks[name], int(kibibytes) * 1024 / 1e9)
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    write_corpora(directory / "1x")
    replicate_corpora(directory / "1x", directory / "10x", 10)

    table, columns = build_table(), []
    table.add_column("")
    for copy_count, hidden in CASES:
        table.add_column(f"{copy_count}x\n{hidden}", justify="right")
        corpora_directory = directory / f"{copy_count}x"
        with TemporaryDirectory(dir=directory) as work_directory:
            columns.append(measure_training(corpora_directory, hidden, Path(work_directory)))
    for row in columns[0]:
        table.add_row(row, *(column[row] for column in columns))
    stdout.print(describe_hardware(), table)


if __name__ == "__main__":
    main()
