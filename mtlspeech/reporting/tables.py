"""The table of test scores that ends a run or a sweep, and the display format of a score."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Group

from mtlspeech.runs.results import Results, TaskResult, get_result_type
from mtlspeech.scoring.metrics import Metric
from mtlspeech.utils.console import build_table


class FinishedRun(NamedTuple):
    directory: Path
    overrides: dict[str, str]
    results: Results


def is_percentage(*metrics: Metric) -> bool:
    """Return whether all `metrics` are displayed in percent."""
    return all(metric.scale == 100 for metric in metrics)


def format_score(value: float, metric: Metric, signed: bool = False) -> str:
    """Scale `value` for display, with one decimal for a percentage and otherwise three."""
    decimals = 1 if is_percentage(metric) else 3
    return f"{metric.scale * value:{'+' if signed else ''}.{decimals}f}"


def format_title_unit(metrics: Iterable[Metric]) -> str:
    """Return the suffix of a table's title, if all its `metrics` are percentages."""
    return " in %" if is_percentage(*metrics) else ""


def format_heading(text: str, metric: Metric, table_metrics: Iterable[Metric]) -> str:
    """Mark a percentage in a table whose title cannot, because it has other units too."""
    return f"{text} (%)" if is_percentage(metric) and not is_percentage(*table_metrics) else text


def find_varying_keys(settings: Sequence[Mapping[str, str]], always: Container[str]) -> list[str]:
    """Return the keys whose values differ between runs, and those in `always`."""
    keys = dict.fromkeys(key for run in settings for key in run)
    return [key for key in keys if key in always or len({run.get(key) for run in settings}) > 1]


def render_score_table(runs: Sequence[FinishedRun]) -> Group:
    """Return a table with a row for each run, and a column for each task and metric."""
    settings = [{"net": run.results.net, "feat": run.results.feat} | run.overrides for run in runs]
    keys = find_varying_keys(settings, always=("net", "feat"))
    columns = {
        (task, name): metric
        for run in runs
        for task, result in run.results.tasks.items()
        for name, metric in get_result_type(result).get_metrics().items()
        if name in result.test
    }

    table = build_table()
    for key in keys:
        table.add_column(key, overflow="fold")
    for (task, _), metric in columns.items():
        heading = format_heading(metric.label, metric, columns.values())
        table.add_column(f"{task}\n{heading}", justify="right", overflow="fold")
    table.add_column("epochs", justify="right")
    for run_settings, (_, _, results) in zip(settings, runs, strict=True):
        cells = [run_settings.get(key, "") for key in keys]
        for (task, name), metric in columns.items():
            scores = results.tasks[task].test if task in results.tasks else {}
            cells.append(format_score(scores[name], metric) if name in scores else "")
        epochs = [str(result.epochs) for result in results.tasks.values()]
        table.add_row(*cells, epochs[0] if results.shared else "/".join(epochs))

    title = f"Test scores{format_title_unit(columns.values())}"
    if any(run.results.synthetic for run in runs):
        title += ", on synthetic speech"
    abbreviations = dict.fromkeys(
        f"{metric.label}: {name.replace('_', ' ')}"
        for (_, name), metric in columns.items()
        if metric.label.lower().replace("-", "_").replace(" ", "_") != name
    )
    legend = ["; ".join(abbreviations)] if abbreviations else []
    return Group("", title, table, *legend)


def describe_protocols(runs: Sequence[Results]) -> list[str]:
    """Return distinct lines on each task's corpus and splits, and on the initial weights."""
    lines = [
        f"{task}: {_describe_protocol(result)}"
        for run in runs
        for task, result in run.tasks.items()
    ]
    if len({run.fold for run in runs}) > 1:
        lines = [re.sub(r"fold \d+ of (\d+)", r"split into \1 folds", line) for line in lines]
    for init in (run.init for run in runs if run.init):
        lines.append(f"init: the trunk, and the heads of {', '.join(init.heads_kept) or 'no task'}")
    return list(dict.fromkeys(lines))


def _describe_protocol(result: TaskResult) -> str:
    notes = [f"{result.corpus}, {result.protocol}"]
    if result.skipped:
        notes.append(f"skipped {result.skipped} faulty, listed in the log")
    if classes := " ".join(result.untrained_classes):
        notes.append(f"not in the train split, so never predicted: {classes:.100}")
    return "; ".join(notes)
