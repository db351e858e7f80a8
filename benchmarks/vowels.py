"""Accuracy on Hillenbrand's children, and time and memory, compared with classifiers on MFCCs."""

import argparse
import json
import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.measurement import Cost, measure_command
from mtlspeech.corpora.readers.hillenbrand import HillenbrandReader
from mtlspeech.corpora.readers.manifest import write_manifest
from mtlspeech.utils.console import build_table, stdout

MEN, ADULTS = ["men"], ["men", "women"]
CASES = (
    "model=pnn",
    "model=psnn",
    "model=psnn model.anti_reinforcement=0",
    "model=psnn position=speaker",
    "model=psnn corpus.spans=false",
    "model=gaussian",
    "model=gaussian position=speaker",
    "model=gaussian corpus.spans=false",
)

Accuracies = list[float]
"""On the children, and on the training data with each token's speaker held out."""


class Benchmark:
    def __init__(self, corpus_root: Path, work_directory: Path) -> None:
        self.corpus_root = corpus_root
        self.work_directory = work_directory
        self.run_directory = work_directory / "run"

    def replicate_corpus(self, copy_count: int) -> Path:
        """Return the manifest of `copy_count` copies, each with distinct files and speakers."""
        corpus = HillenbrandReader(root=self.corpus_root).read()
        directory = self.work_directory / f"{copy_count}x"
        directory.mkdir(exist_ok=True)
        copies = []
        for index in range(copy_count):
            for utterance in corpus.utterances:
                copy_id, speaker = f"{utterance.id}-{index}", f"{utterance.speaker}-{index}"
                audio = Path(shutil.copy(utterance.audio, directory / f"{copy_id}.wav"))
                copies.append(replace(utterance, id=copy_id, speaker=speaker, audio=audio))
        manifest = directory / "tokens.csv"
        with manifest.open("w", encoding="utf-8", newline="") as file:
            write_manifest(file, copies)
        return manifest

    def run_mtlspeech(self, train_groups: list[str], *overrides: str) -> tuple[Cost, Accuracies]:
        shutil.rmtree(self.run_directory, ignore_errors=True)
        groups = f"train_on=[{','.join(train_groups)}]", "test_on=[children]"
        output = f"hydra.run.dir={self.run_directory}"
        cost = measure_command("-m", "mtlspeech.vowels", *groups, *overrides, output)
        task = json.loads((self.run_directory / "results.json").read_bytes())["tasks"]["vowel"]
        return cost, [task[split]["accuracy"] for split in ("test", "validation")]

    def run_baselines(
        self, train_groups: list[str], manifest: Path, *flags: str
    ) -> tuple[Cost, dict[str, Accuracies]]:
        output_path = self.work_directory / "accuracies.json"
        command = "-m", "benchmarks.alternatives.mfcc_vowels", manifest, output_path
        cost = measure_command(*command, "--train-on", *train_groups, *flags)
        return cost, json.loads(output_path.read_bytes())


def print_accuracies(benchmark: Benchmark) -> None:
    manifest = benchmark.replicate_corpus(1)
    corpus_overrides = "corpus=hillenbrand", f"corpus.root={benchmark.corpus_root}"
    table = build_table()
    table.add_column("accuracy, %")
    rows = defaultdict(list)
    for groups in (MEN, ADULTS):
        for split in ("children", "training data"):
            table.add_column(f"{'+'.join(groups)}:\n{split}", justify="right")
        for name, accuracies in benchmark.run_baselines(groups, manifest)[1].items():
            rows[f"{name} on MFCCs"] += accuracies
        for case in CASES:
            rows[case] += benchmark.run_mtlspeech(groups, *corpus_overrides, *case.split())[1]
    for name, accuracies in rows.items():
        table.add_row(name, *(f"{100 * accuracy:.1f}" for accuracy in accuracies))
    stdout.print(table)


def print_costs(benchmark: Benchmark, copy_count: int, repeat_count: int) -> None:
    manifest = benchmark.replicate_corpus(copy_count)
    costs = defaultdict(list)
    for _ in range(repeat_count):
        for model in ("pnn", "psnn", "gaussian"):  # `predict` below loads the last one
            overrides = "corpus=csv", f"corpus.root={manifest}", f"model={model}"
            costs[model].append(benchmark.run_mtlspeech(ADULTS, *overrides)[0])
        for case in ("LDA", "LDA --test-only"):
            cost, _ = benchmark.run_baselines(ADULTS, manifest, "--classifiers", *case.split())
            costs[case].append(cost)
        arguments = benchmark.run_directory, manifest.parent, "--format=json"
        costs["predict, gaussian"].append(measure_command("-m", "mtlspeech.predict", *arguments))
    table = build_table()
    for header in (f"{copy_count}x the corpus", "seconds", "peak MB"):
        table.add_column(header, justify="right")
    for case, measurements in costs.items():
        seconds, megabytes = map(median, zip(*measurements, strict=True))
        table.add_row(case, f"{seconds:.1f}", f"{megabytes:.0f}")
    stdout.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the directory of Hillenbrand's corpus")
    parser.add_argument("--only", choices=("accuracy", "costs"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = Benchmark(arguments.root, Path(work_directory))
        if arguments.only != "costs":
            print_accuracies(benchmark)
        if arguments.only != "accuracy":
            print_costs(benchmark, copy_count=1, repeat_count=3)
            print_costs(benchmark, copy_count=10, repeat_count=1)


if __name__ == "__main__":
    main()
