"""`mtlspeech vowels`: train a vowel recognizer on some speaker groups, and test it on others."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from rich.console import Group, RenderableType
from rich.table import Table

from mtlspeech.cli.job import Job
from mtlspeech.cli.overrides import build_run_name, get_cache_directory, register_resolver
from mtlspeech.cli.sweep import Sweep
from mtlspeech.reporting.corpus import format_corpus_summary
from mtlspeech.reporting.tables import FinishedRun, describe_protocols, find_varying_keys
from mtlspeech.runs.predictions import read_statistics
from mtlspeech.runs.results import VOWEL_TASK
from mtlspeech.utils.console import build_table, stdout
from mtlspeech.vowels.config import parse_config

MAX_DISPLAYED_CLASSES = 16
MAX_DISPLAYED_GROUPS = 6


def render_summary(runs: Sequence[FinishedRun]) -> Group:
    """Return the accuracy by group and, for a single run, its confusion matrix and design."""
    results = [run.results for run in runs]
    details: list[RenderableType] = []
    if len(runs) == 1:
        details = [*_render_confusions(runs[0]), "", _format_design(runs[0])]
    subject = ", on synthetic vowels" if any(result.synthetic for result in results) else ""
    title = f"Accuracy in %{subject} (training data: leave-one-speaker-out)"
    test_metrics = (result.tasks[VOWEL_TASK].test for result in results)
    groups = list(dict.fromkeys(group for metrics in test_metrics for group in metrics["by_group"]))
    notes = describe_protocols(results)
    if len(groups) > MAX_DISPLAYED_GROUPS:
        notes = [f"results.json has the accuracy of each of the {len(groups)} groups.", *notes]
        groups = []
    return Group(*details, "", title, _render_accuracy_table(runs, groups), "", *notes)


def _render_accuracy_table(runs: Sequence[FinishedRun], groups: Sequence[str]) -> Table:
    run_overrides = [{"model": run.results.net} | run.overrides for run in runs]
    keys = find_varying_keys(run_overrides, always=("model",))
    table = build_table()
    for key in keys:
        table.add_column(key, overflow="fold")
    for header in ("training\ndata", *(f"test\n{group}" for group in groups), "test\nall"):
        table.add_column(header, justify="right", overflow="fold")
    for run, overrides in zip(runs, run_overrides, strict=True):
        task = run.results.tasks[VOWEL_TASK]
        group_accuracies = map(task.test["by_group"].get, groups)
        accuracies = (task.validation["accuracy"], *group_accuracies, task.test["accuracy"])
        cells = ("" if accuracy is None else f"{100 * accuracy:.1f}" for accuracy in accuracies)
        table.add_row(*(overrides.get(key, "") for key in keys), *cells)
    return table


def _render_confusions(run: FinishedRun) -> list[RenderableType]:
    statistics = read_statistics(run.directory, VOWEL_TASK, run.results.tasks[VOWEL_TASK], "test")
    classes = statistics.columns
    if statistics.confusions is None or len(classes) > MAX_DISPLAYED_CLASSES:
        return []
    table = build_table()
    for header in ("", *classes):
        table.add_column(header, justify="right", overflow="fold")
    for label, counts in zip(classes, statistics.confusions, strict=True):
        table.add_row(label, *(str(count or ".") for count in counts))
    return ["", "Test confusion matrix: rows are true vowels, and columns are predictions", table]


def _format_design(run: FinishedRun) -> str:
    design = run.results.tasks[VOWEL_TASK].design or {}
    fields = (f"{key}={value}" for key, value in design.items() if key not in ("name", "position"))
    return f"Model: {' '.join(fields)}"


def run_job(job: Job) -> None:
    values = cast(dict[str, Any], OmegaConf.to_container(job.config, resolve=True))
    config, effective_values = parse_config(values, get_cache_directory(job.config))
    if config.is_demo:
        job.print_once("Training on synthetic vowels, since no corpus was given.", style="yellow")

    # These import torch, which `--help` and configuration errors do not need.
    from mtlspeech.vowels.splits import prepare_dataset
    from mtlspeech.vowels.training import SearchSpace, train_and_test

    search_space = SearchSpace(config.model)
    dataset = prepare_dataset(config)
    job.print_once(format_corpus_summary(VOWEL_TASK, dataset.corpus, dataset.classes))
    train = partial(train_and_test, dataset, search_space, config)
    job.execute_once(effective_values, {VOWEL_TASK: dataset.corpus.compute_digest()}, train)


def print_summary(runs: Sequence[FinishedRun], output_directory: Path) -> None:
    stdout.print(render_summary(runs))


def resolve_run_name(_root_: DictConfig) -> str:
    """Return the name of a job's run directory. OmegaConf passes the config as `_root_`."""
    parts = [str(OmegaConf.select(_root_, key)) for key in ("corpus.corpus", "model.name")]
    parts += [f"{key}{_root_.get(key)}" for key in ("fold", "seed")]
    return build_run_name(parts, ("corpus", "model", "fold", "seed"))


def main() -> None:
    register_resolver("vowel_run_name", resolve_run_name)
    Sweep("vowels", run_job).main(print_summary)


if __name__ == "__main__":
    main()
