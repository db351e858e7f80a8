"""The recipes' scores, robustness and prediction speed, compared with scikit-learn baselines.

DATA contains `timit-sample`, `crema-d` and `emodb`. Each SWEEP has five finished folds of a recipe
on the first two. EmoDB is the cross-corpus test.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import soundfile
from sklearn.pipeline import Pipeline

from benchmarks.alternatives.classifiers import BASELINES, Examples
from benchmarks.inputs import FOLDS, get_real_overrides, prepare_job
from mtlspeech import Recognizer
from mtlspeech.corpora.audio import SAMPLE_RATE, read_audio
from mtlspeech.corpora.corpus import Corpus, Utterance
from mtlspeech.corpora.readers import build_reader
from mtlspeech.features.cache import load_or_compute_features
from mtlspeech.inference.evaluation import evaluate_corpus
from mtlspeech.reporting.sections import Report, format_estimate
from mtlspeech.reporting.systems import FEATURE_KEY, System
from mtlspeech.scoring.intervals import RunStatistics, estimate_metric
from mtlspeech.scoring.metrics import Metric, Statistics
from mtlspeech.tasks.classification import ACCURACY, count_predictions
from mtlspeech.tasks.data import Task
from mtlspeech.tasks.utterance_classification import compute_unweighted_accuracy
from mtlspeech.utils.console import stdout

SECTIONS = ("scores", "speed", "baselines")
METRICS = {"phoneme": ACCURACY, "emotion": Metric(compute_unweighted_accuracy, "unweighted")}
ENCODER_STRIDE = 3  # an encoder is slow, so it is tested on every third emotion utterance


class Perturbation(NamedTuple):
    transform: Callable[[np.ndarray], np.ndarray]
    subtype: str = "FLOAT"
    """The WAV sample format. Floats do not clip."""
    tasks: Sequence[str] = tuple(METRICS)


def add_pauses(samples: np.ndarray) -> np.ndarray:
    """Pad each end with 2 s of the recording's lowest-energy 200 ms, repeated."""
    windows = np.lib.stride_tricks.sliding_window_view(samples, SAMPLE_RATE // 5)[::800]
    pause = np.tile(windows[windows.std(axis=1).argmin()], 10)
    return np.concatenate([pause, samples, pause])


PERTURBATIONS = {
    "unchanged": Perturbation(np.asarray),
    "-20 dB in 16 bits": Perturbation(lambda samples: samples / 10, "PCM_16"),
    "+20 dB": Perturbation(lambda samples: samples * 10),
    "with pauses": Perturbation(add_pauses, tasks=["emotion"]),
}


def format_pooled_score(task: str, folds: Sequence[Statistics]) -> str:
    """Return the task's metric over all folds, with its confidence interval."""
    columns = sorted({name for statistics in folds for name in statistics.columns})
    runs = [
        RunStatistics(0, fold, statistics.speakers, statistics.reindex_columns(columns).sums)
        for fold, statistics in enumerate(folds)
    ]
    return format_estimate(estimate_metric(runs, METRICS[task]))


def print_scores(system: System) -> None:
    scores = [f"{task} {format_estimate(system.main_scores[task])}" for task in METRICS]
    phone_error_rate = format_estimate(system.scores["phoneme"]["per"])
    stdout.print(f"{system.name}: {', '.join(scores)}, PER {phone_error_rate}")


def print_cross_corpus_score(system: System, emodb: Corpus) -> None:
    folds = [evaluate_corpus(run.directory, "emotion", emodb).statistics for run in system.runs]
    stdout.print(f"  on EmoDB: {format_pooled_score('emotion', folds)}")


def write_perturbed_copies(
    utterances: Iterable[Utterance], perturbation: Perturbation, directory: Path
) -> list[Utterance]:
    copies = []
    for index, utterance in enumerate(utterances):
        path = directory / f"{index}.wav"
        samples = perturbation.transform(read_audio(*utterance.clip))
        soundfile.write(path, samples, SAMPLE_RATE, perturbation.subtype)
        copies.append(replace(utterance, audio=path))
    return copies


def print_robustness(system: System, tasks: Sequence[Task]) -> None:
    """Score the system's first run on perturbed copies of each task's test split."""
    emotion_stride = 1 if system.settings[FEATURE_KEY] == "mspec" else ENCODER_STRIDE
    for name, perturbation in PERTURBATIONS.items():
        scores = []
        for task in (task for task in tasks if task.name in perturbation.tasks):
            stride = emotion_stride if task.name == "emotion" else 1
            utterances = task.utterances_by_split["test"][::stride]
            with TemporaryDirectory() as directory:
                copies = write_perturbed_copies(utterances, perturbation, Path(directory))
                corpus = replace(task.corpus, utterances=copies)
                result = evaluate_corpus(system.runs[0].directory, task.name, corpus).result
            scores.append(f"{task.name} {100 * result.test[task.task_type.default_metric]:.1f}")
        stdout.print(f"  fold 0, {name}: {', '.join(scores)}")


def print_speed(system: System, emodb: Corpus) -> None:
    recognizer = Recognizer.load(system.runs[0].directory, device="cpu")
    start = time.perf_counter()
    recognitions = recognizer.each(utterance.audio for utterance in emodb.utterances)
    audio_seconds = sum(recognition.duration for recognition in recognitions)
    speed = audio_seconds / (time.perf_counter() - start)
    stdout.print(f"  prediction on the CPU: {speed:.0f} times real time")


def score_classifier(classifier: Pipeline, examples: Examples) -> Statistics:
    predictions = classifier.predict(examples.inputs)
    rows = zip(examples.speakers, examples.labels, predictions, strict=True)
    return count_predictions(Counter(rows))


def print_baseline(name: str, data_directory: Path, emodb: Corpus) -> None:
    baseline, test_folds, emodb_folds = BASELINES[name], defaultdict(list), []
    overrides = [*get_real_overrides(data_directory), *baseline.overrides]
    for fold in FOLDS:
        config, tasks = prepare_job([*overrides, f"fold={fold}"])
        for task in tasks:
            classifier = baseline.fit_classifier(task)
            examples = baseline.build_examples(task, "test")
            test_folds[task.name].append(score_classifier(classifier, examples))
            if task.name == "emotion":
                frames, _ = load_or_compute_features(
                    emodb.utterances, config.feat, task.frames.resolution, config.cache_dir
                )
                clips = np.split(frames.values, frames.offsets[1:-1])
                examples = baseline.pool_utterances(emodb.utterances, clips)
                emodb_folds.append(score_classifier(classifier, examples))
    scores = (f"{task} {format_pooled_score(task, folds)}" for task, folds in test_folds.items())
    stdout.print(f"{name}: {', '.join(scores)}")
    stdout.print(f"  on EmoDB: {format_pooled_score('emotion', emodb_folds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("sweeps", type=Path, nargs="*", metavar="SWEEP")
    parser.add_argument("--only", choices=SECTIONS)
    arguments = parser.parse_args()
    sections = [arguments.only] if arguments.only else SECTIONS
    emodb = build_reader("emodb", {"root": arguments.data / "emodb"}).read()
    for sweep_directory in arguments.sweeps:
        stdout.print(sweep_directory, style="bold")
        for system in Report.from_directories([sweep_directory]).systems:
            is_shared = system.settings["net.shared"]
            if "scores" in sections:
                print_scores(system)
            if "scores" in sections and is_shared:
                print_cross_corpus_score(system, emodb)
                _, tasks = prepare_job(get_real_overrides(arguments.data))
                print_robustness(system, tasks)
            if "speed" in sections and is_shared:
                print_speed(system, emodb)
    if "baselines" in sections:
        for name in BASELINES:
            print_baseline(name, arguments.data, emodb)


if __name__ == "__main__":
    main()
