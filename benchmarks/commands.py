"""The time and peak memory of each command on the CPU, compared with a short baseline script.

Startup is included. The audio is the demo speech, and the model is `wsprop3` at the default widths.
"""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.inputs import (
    get_synthetic_overrides,
    replicate_corpora,
    synthesize_speech,
    write_clips,
    write_corpora,
    write_long_recording,
)
from benchmarks.measurement import Cost, call_in_new_process, describe_hardware, measure_command
from mtlspeech import train
from mtlspeech.__main__ import COMMANDS
from mtlspeech.utils.console import build_table, iterate_with_progress, stdout

SHORT_CASE_REPEATS = 3
SPEAKER_COUNTS = (20, 4, 5, 0)
TURN_COUNTS = dict.fromkeys(("ang", "hap", "neu", "sad"), 70)
COPY_COUNT = 20  # of the small corpora, which gives TIMIT's size
HEADINGS = ("seconds", "peak MB", "script,\nseconds", "script,\npeak MB", "script /\nours")
MTLSPEECH, SCRIPT = ("-m", "mtlspeech"), ("-m", "benchmarks.alternatives.scripts")
RECOGNIZER_PROGRAM = """import sys, pathlib, mtlspeech
recognizer = mtlspeech.Recognizer.load(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).iterdir(): recognizer(path)"""


class Case(NamedTuple):
    name: str
    command: Sequence[object]
    """The arguments of `python`."""
    baseline: Sequence[object] = ()
    repeat_count: int = 1


class Benchmark:
    """Writes the inputs of every case in `directory`, and measures the cases."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.run_directory = directory, directory / "run"
        self.output_directory = directory / "output"
        self.small_corpora, self.large_corpora = directory / "small", directory / "large"
        self.single_step_overrides = [
            "trainer.max_epochs=1",
            "trainer.limit_train_batches=1",
            f"cache_dir={directory}",
        ]
        write_corpora(self.small_corpora, SPEAKER_COUNTS, TURN_COUNTS)
        replicate_corpora(self.small_corpora, self.large_corpora, COPY_COUNT)
        overrides = *get_synthetic_overrides(self.small_corpora), *self.single_step_overrides
        measure_command(*MTLSPEECH, "train", *overrides, f"hydra.run.dir={self.run_directory}")

    def iterate_training_cases(self) -> Iterator[Case]:
        small, large, output = self.small_corpora, self.large_corpora, self.output_directory
        for name, corpora, epoch_count, *overrides in (
            ("256 x 3, 2 epochs", small, 2, "net.hidden=[256,256,256]"),
            ("default widths, 2 epochs", small, 2),
            ("400, 200, dropout 0.2, 20 epochs", small, 20, "net.hidden=[400,200]", "dropout=0.2"),
            ("256 x 3, 3 epochs at TIMIT's size", large, 3, "net.hidden=[256,256,256]"),
        ):
            overrides += get_synthetic_overrides(corpora)
            overrides += f"trainer.max_epochs={epoch_count}", "patience=99"
            overrides += "trainer.accelerator=cpu", f"cache_dir={output}"
            yield Case(
                f"train {name}",
                [*MTLSPEECH, "train", *overrides, f"hydra.run.dir={output / 'run'}"],
                [
                    "-m",
                    "benchmarks.alternatives.train",
                    "plain",
                    output / "scores.json",
                    *overrides,
                ],
            )

    def iterate_audio_cases(self) -> Iterator[Case]:
        directory, run = self.directory, self.run_directory
        speech = synthesize_speech(directory)
        clips = {count: write_clips(directory / str(count), speech, count) for count in (20, 1000)}
        for count, repeat_count in ((20, SHORT_CASE_REPEATS), (1000, 1)):
            manifest = clips[count].with_suffix(".csv")
            yield Case(
                f"describe {count} clips",
                [*MTLSPEECH, "describe", "csv", manifest],
                [*SCRIPT, "describe", manifest],
                SHORT_CASE_REPEATS,
            )
            yield Case(
                f"evaluate {count} clips",
                [*MTLSPEECH, "evaluate", run, "emotion", "csv", manifest],
                [*SCRIPT, "evaluate", run, manifest],
                repeat_count,
            )
        mp3_clips = write_clips(directory / "mp3", speech, 300, "mp3", 44_100)
        long_recording = write_long_recording(directory / "hour.wav", speech, 3600)
        for name, audio_path, repeat_count in (
            ("1 clip", clips[20] / "0.wav", SHORT_CASE_REPEATS),
            ("1000 clips", clips[1000], 1),
            ("300 MP3 clips", mp3_clips, 1),
            ("an hour of 48 kHz stereo", long_recording, 1),
        ):
            yield Case(
                f"predict {name}",
                [*MTLSPEECH, "predict", run, audio_path, "--format=json"],
                [*SCRIPT, "predict", run, audio_path],
                repeat_count,
            )
        yield Case(
            "Recognizer, 1000 calls",
            ["-c", RECOGNIZER_PROGRAM, run, clips[1000]],
            [*SCRIPT, "predict", run, clips[1000]],
        )

    def iterate_report_cases(self) -> Iterator[Case]:
        """Train the sweeps to report on, and print the startup times of their jobs."""
        for name, corpora, fold_count in (
            ("10 runs", self.small_corpora, 5),
            ("4 runs at TIMIT's size", self.large_corpora, 2),
        ):
            sweep_directory = corpora / "sweep"
            overrides = [*get_synthetic_overrides(corpora), *self.single_step_overrides]
            overrides += "net=sref3,sprop3", f"fold=range({fold_count})", "net.hidden=[32]"
            durations = call_in_new_process(measure_job_startups, sweep_directory, overrides)
            formatted = " ".join(f"{seconds:.2f}" for seconds in durations)
            stdout.print(f"Sweep of {name}, seconds to each later job's first update: {formatted}")
            yield Case(
                f"report {name}",
                [*MTLSPEECH, "report", sweep_directory, "--out", self.output_directory],
                [*SCRIPT, "report", sweep_directory, self.output_directory / "figure.svg"],
                SHORT_CASE_REPEATS,
            )

    def iterate_cases(self, data_directory: Path | None) -> Iterator[Case]:
        for name in COMMANDS:
            yield Case(f"{name} --help", [*MTLSPEECH, name, "--help"], (), SHORT_CASE_REPEATS)
        if data_directory:
            command = [*MTLSPEECH, "describe", "timit", data_directory / "timit-sample"]
            yield Case("describe the TIMIT sample", command, (), SHORT_CASE_REPEATS)
        yield from self.iterate_training_cases()
        yield from self.iterate_audio_cases()
        yield from self.iterate_report_cases()
        arguments = "export", self.run_directory, self.output_directory / "model.onnx"
        yield Case("export", [*MTLSPEECH, *arguments], [*SCRIPT, *arguments])

    def measure_case(self, case: Case) -> list[Cost]:
        """Return the median costs of the command and of its baseline, if any, run alternately."""
        commands = [case.command, case.baseline] if case.baseline else [case.command]
        costs = [[] for _ in commands]
        for _ in range(case.repeat_count):
            for command, command_costs in zip(commands, costs, strict=True):
                shutil.rmtree(self.output_directory, ignore_errors=True)
                self.output_directory.mkdir()
                command_costs.append(measure_command(*command))
        return [Cost(*map(median, zip(*repeats, strict=True))) for repeats in costs]


def measure_job_startups(sweep_directory: Path, overrides: Sequence[str]) -> list[float]:
    """Run a sweep, and return the seconds from each job's results to the next's first update."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    update_times = []
    register_optimizer_step_post_hook(lambda *_: update_times.append(time.time()))
    sys.argv[1:] = ["-m", f"hydra.sweep.dir={sweep_directory}", *overrides]
    with redirect_stdout(StringIO()) as output, redirect_stderr(output):
        try:
            train.main()
        except SystemExit as error:
            if error.code:
                sys.exit(output.getvalue())
    end_times = sorted(path.stat().st_mtime for path in sweep_directory.glob("*/results.json"))
    return [min(t for t in update_times if t > end) - end for end in end_times[:-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory that contains timit-sample")
    data_directory = parser.parse_args().data
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the scripts use only the CPU
    table = build_table()
    table.add_column("command")
    for heading in HEADINGS:
        table.add_column(heading, justify="right")
    with TemporaryDirectory() as directory:
        benchmark = Benchmark(Path(directory))
        cases = list(benchmark.iterate_cases(data_directory))
        for case in iterate_with_progress(cases, len(cases), "timing"):
            costs = benchmark.measure_case(case)
            cells = [text for c in costs for text in (f"{c.seconds:.2f}", f"{c.megabytes:.0f}")]
            if case.baseline:
                cells.append(f"{costs[1].seconds / costs[0].seconds:.1f}")
            table.add_row(case.name, *cells)
    stdout.print(describe_hardware(), table)


if __name__ == "__main__":
    main()
