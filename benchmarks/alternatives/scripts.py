"""The short scripts that a user would write instead of the commands other than `train`.

Usage: `python -m benchmarks.alternatives.scripts COMMAND PATH...`. Each script imports only what it
needs, since its imports are timed, and does less than the command:

- `predict` has no decoder, calibration or speech detection.
- `export` outputs only the frames' logits.
- `report` computes one bootstrap over speakers and draws one figure.
- `describe` validates nothing.
"""

import csv
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.alternatives.paper import PaperNetwork


def load_network(run_directory: Path) -> tuple["PaperNetwork", dict[str, dict]]:
    """Return the run's first network, and the `tasks` of its `model.json`."""
    from safetensors.torch import load_file

    from benchmarks.alternatives.paper import FRAME_SIZE, PaperNetwork

    card = json.loads((run_directory / "model/model.json").read_bytes())
    class_counts = {name: len(task["classes"]) for name, task in card["tasks"].items()}
    network = PaperNetwork([FRAME_SIZE, *card["networks"][0]["hidden"]], class_counts, 0)
    head_names = {f"branches.{i}.output": f"heads.{task}" for i, task in enumerate(class_counts)}
    state = {}
    for key, tensor in load_file(run_directory / "model/weights.safetensors").items():
        if key.startswith("0."):
            layer, _, parameter = key.removeprefix("0.").rpartition(".")
            state[f"{head_names.get(layer, layer)}.{parameter}"] = tensor
    network.load_state_dict(state)
    return network.eval().requires_grad_(False), card["tasks"]


def iterate_predictions(
    run_directory: Path, paths: Sequence[Path], tasks: Sequence[str]
) -> Iterator[dict[str, str | list[str]]]:
    """Yield each file's label or label sequence, by task."""
    import torch

    from benchmarks.alternatives.paper import INFERENCE_BATCH_FRAMES, Mspec, read_waveform

    network, cards = load_network(run_directory)
    extractors = {task: Mspec(**cards[task]["resolution"]) for task in tasks}
    statistics = {task: torch.tensor([*cards[task]["normalisation"].values()]) for task in tasks}
    for path in paths:
        waveform, prediction = read_waveform(path), {}
        for task in tasks:
            (mean, std), classes = statistics[task], cards[task]["classes"]
            batches = ((extractors[task](waveform) - mean) / std).split(INFERENCE_BATCH_FRAMES)
            posteriors = torch.cat([network(batch, task).softmax(dim=1) for batch in batches])
            if cards[task]["level"] == "frame":
                frame_labels = posteriors.argmax(dim=1).tolist()
                prediction[task] = [classes[label] for label, _ in groupby(frame_labels)]
            else:
                prediction[task] = classes[posteriors.sum(dim=0).argmax()]
        yield prediction


def predict_files(run_directory: Path, audio_path: Path) -> None:
    paths = sorted(audio_path.iterdir()) if audio_path.is_dir() else [audio_path]
    for prediction in iterate_predictions(run_directory, paths, ["phoneme", "emotion"]):
        print(json.dumps(prediction))


def evaluate_manifest(run_directory: Path, manifest: Path) -> None:
    rows = read_rows(manifest)
    paths = [manifest.parent / row["path"] for row in rows]
    pairs = zip(rows, iterate_predictions(run_directory, paths, ["emotion"]), strict=True)
    print(Counter((row["label"], prediction["emotion"]) for row, prediction in pairs))


def export_model(run_directory: Path, output_path: Path) -> None:
    import torch

    from benchmarks.alternatives.paper import SAMPLE_RATE, Mspec

    network, cards = load_network(run_directory)

    class WaveformModel(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network
            self.extractors = torch.nn.ModuleList(Mspec(**c["resolution"]) for c in cards.values())

        def forward(self, waveform: torch.Tensor) -> list[torch.Tensor]:
            logits = []
            for (task, card), mspec in zip(cards.items(), self.extractors, strict=True):
                mean, std = map(torch.tensor, card["normalisation"].values())
                logits.append(self.network((mspec(waveform) - mean) / std, task))
            return logits

    inputs = (torch.zeros(SAMPLE_RATE),)
    torch.onnx.export(WaveformModel().eval(), inputs, output_path, dynamic_shapes=({0: "samples"},))


def describe_manifest(manifest: Path) -> None:
    from lhotse import CutSet, Recording, RecordingSet

    paths = (manifest.parent / row["path"] for row in read_rows(manifest))
    CutSet.from_manifests(RecordingSet.from_recordings(map(Recording.from_file, paths))).describe()


def report_sweep(sweep_directory: Path, figure_path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure
    from scipy.stats import bootstrap

    is_correct = defaultdict(lambda: defaultdict(list))  # by network and task, then by speaker
    for results_path in sweep_directory.glob("*/results.json"):
        results = json.loads(results_path.read_bytes())
        for task in results["tasks"]:
            by_speaker = is_correct[f"{results['net']} {task}"]
            for row in read_rows(results_path.parent / f"predictions/{task}.csv"):
                by_speaker[row["speaker"]].append(row["label"] == row["predicted"])
    axes = Figure().subplots()
    for name, by_speaker in is_correct.items():
        accuracies = [np.mean(values) for values in by_speaker.values()]
        interval = bootstrap([accuracies], np.mean, method="basic").confidence_interval
        axes.plot(interval, [name, name])
    axes.figure.savefig(figure_path)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


SCRIPTS = {
    "describe": describe_manifest,
    "evaluate": evaluate_manifest,
    "export": export_model,
    "predict": predict_files,
    "report": report_sweep,
}

if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](*map(Path, sys.argv[2:]))
