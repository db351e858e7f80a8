"""Systems: groups of runs that differ only in seed and fold, with their names and scores."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from mtlspeech.corpora.corpus import Split
from mtlspeech.runs.directory import Run
from mtlspeech.runs.identity import Settings, find_ineffective_keys
from mtlspeech.runs.predictions import read_statistics
from mtlspeech.runs.results import TaskResult, get_result_type
from mtlspeech.scoring.intervals import Estimate, RunStatistics, average_estimates, estimate_metric
from mtlspeech.scoring.metrics import SUPPORT, Metric, Statistics

TASK_MEAN = "mean of tasks"
EXPERIMENT_KEY, FEATURE_KEY = "experiment", "feat.name"
MODEL_KEYS = ("net.name", "model.name")
MIN_DEFAULT_FRACTION = 2 / 3  # names omit a setting that more than this fraction of systems has


@dataclass(eq=False)
class System:
    name: str
    model_name: str
    """`name` without the feature: a row of the main table."""
    feature_name: str
    runs: list[Run]
    split: Split
    implicit_settings: list[str]
    """The `key=value` settings that `name` omits, because most systems have them."""

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def tasks(self) -> dict[str, TaskResult]:
        return self.runs[0].results.tasks

    @property
    def seeds(self) -> set[int]:
        return {run.results.seed for run in self.runs}

    @property
    def folds(self) -> set[int]:
        return {run.results.fold for run in self.runs}

    @cached_property
    def statistics(self) -> dict[str, list[Statistics]]:
        """By task, in the order of `runs`."""
        return {
            task: [read_statistics(run.directory, task, result, self.split) for run in self.runs]
            for task, result in self.tasks.items()
        }

    @cached_property
    def scores(self) -> dict[str, dict[str, Estimate]]:
        """By task and metric."""
        scores = {}
        for task, result in self.tasks.items():
            columns, population = self.get_columns(task), self.find_population(task)
            runs = self.select_statistics(task, columns, self.folds)
            scores[task] = {
                name: estimate_metric(runs, metric, population)
                for name, metric in get_result_type(result).get_metrics(columns).items()
            }
        return scores

    @cached_property
    def main_scores(self) -> dict[str, Estimate]:
        """Each task's `metric`, then their mean if there is one."""
        return add_task_mean(
            {task: self.scores[task][result.metric] for task, result in self.tasks.items()}
        )

    @cached_property
    def column_scores(self) -> dict[str, dict[str, dict[str, Estimate]]]:
        """By task, column metric and column."""
        scores = {}
        for task, result in self.tasks.items():
            columns = self.get_columns(task)
            runs = self.select_statistics(task, columns, self.folds)
            scores[task] = {
                name: estimate_by_column(runs, metric, columns)
                for name, metric in get_result_type(result).column_metrics.items()
            }
        return scores

    def get_columns(self, task: str) -> list[str]:
        """Return the sorted union of the runs' columns, which are classes or targets."""
        return sorted({name for statistics in self.statistics[task] for name in statistics.columns})

    def find_population(self, task: str) -> str:
        """Return the first task that shares a speaker with `task`."""
        speakers = {
            name: {speaker for statistics in by_run for speaker in statistics.speakers}
            for name, by_run in self.statistics.items()
        }
        return next(name for name in speakers if speakers[name] & speakers[task])

    def select_statistics(
        self, task: str, columns: Sequence[str], folds: Collection[int]
    ) -> list[RunStatistics]:
        """Return the sums over `columns` of the runs on `folds`."""
        return [
            RunStatistics(
                run.results.seed,
                run.results.fold,
                statistics.speakers,
                statistics.reindex_columns(columns).sums,
            )
            for run, statistics in zip(self.runs, self.statistics[task], strict=True)
            if run.results.fold in folds
        ]

    def sum_confusions(self, task: str) -> NDArray[np.int64] | None:
        """Return all runs' `[true, predicted]` counts, or None if the task type has none."""
        columns = self.get_columns(task)
        counts = np.zeros((len(columns), len(columns)), np.int64)
        for statistics in self.statistics[task]:
            if statistics.confusions is None:
                return None
            indices = np.searchsorted(columns, statistics.columns)
            counts[np.ix_(indices, indices)] += statistics.confusions
        return counts


def add_task_mean(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    """Append the mean of two or more tasks whose metrics have one scale and direction."""
    mean = average_estimates(list(estimates.values())) if len(estimates) > 1 else None
    return estimates | {TASK_MEAN: mean} if mean else estimates


def estimate_by_column(
    runs: Sequence[RunStatistics], metric: Metric, columns: Sequence[str]
) -> dict[str, Estimate]:
    """Estimate `metric` on each column alone, over the speakers who have references in it."""
    estimates = {}
    for index, column in enumerate(columns):
        column_runs = [
            RunStatistics(seed, fold, [speakers[row] for row in rows], sums[rows, :, index, None])
            for seed, fold, speakers, sums in runs
            if (rows := np.flatnonzero(sums[:, SUPPORT, index]).tolist())
        ]
        if column_runs:
            estimates[column] = estimate_metric(column_runs, metric)
    return estimates


def build_systems(runs: Iterable[Run], split: Split) -> list[System]:
    """Group `runs` by their settings, and name each group by the settings that distinguish it."""
    groups = _group_runs(runs)
    first_runs = [group[0] for group in groups]
    keys = _find_distinguishing_keys(
        [run.settings | {EXPERIMENT_KEY: run.experiment} for run in first_runs]
    )
    assignments = [
        [f"{key}={format_setting(run.settings.get(key))}" for key in keys] for run in first_runs
    ]
    defaults = {
        assignment
        for assignment, count in Counter(chain(*assignments)).items()
        if count > MIN_DEFAULT_FRACTION * len(groups)
    }
    experiments = {run.experiment for run in first_runs}
    features = {run.settings.get(FEATURE_KEY, "") for run in first_runs}
    systems = []
    for group, run, group_assignments in zip(groups, first_runs, assignments, strict=True):
        words = [run.experiment] if run.experiment and len(experiments) > 1 else []
        words += [str(run.settings[key]) for key in MODEL_KEYS if key in run.settings]
        words += [assignment for assignment in group_assignments if assignment not in defaults]
        model_name, feature_name = " ".join(words), run.settings.get(FEATURE_KEY, "")
        name = f"{model_name} {feature_name}" if len(features) > 1 else model_name
        implicit = [assignment for assignment in group_assignments if assignment in defaults]
        systems.append(System(name, model_name, feature_name, group, split, implicit))
    return systems


def format_setting(value: object) -> str:
    """Return `value` as it is written in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _group_runs(runs: Iterable[Run]) -> list[list[Run]]:
    """Return groups in the order of the paper's table. A repeated seed and fold counts once."""

    def get_sort_key(group: Sequence[Run]) -> tuple[bool, ...]:
        settings = group[0].settings
        keys = ("net.head_layers", "net.without_dropout", "net.shared")
        return *(bool(settings.get(key)) for key in keys), settings.get(FEATURE_KEY) != "mspec"

    groups: dict[str, dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        group = groups[json.dumps(run.settings, sort_keys=True)]
        group.setdefault((run.results.seed, run.results.fold), run)
    return sorted(
        ([group[key] for key in sorted(group)] for group in groups.values()), key=get_sort_key
    )


def _find_distinguishing_keys(configs: Sequence[Settings]) -> list[str]:
    """Return the keys that vary, unless the experiment or a key in their section implies them."""

    def count_distinct(keys: Sequence[str], subset: Iterable[Settings] = configs) -> int:
        return len({format_setting([config.get(key) for key in keys]) for config in subset})

    def is_varying(key: str, subset: Sequence[Settings]) -> bool:
        if key == "code" or key.endswith(".data"):  # no experiment sets these
            return count_distinct([key], subset) > 1
        # A key that a version lacks, or that has no effect, does not count as another value.
        versions = {config["code"] for config in subset if key in config}
        subset = [config for config in subset if config["code"] in versions]
        subset = [config for config in subset if key not in find_ineffective_keys(config)]
        experiment_count = count_distinct([EXPERIMENT_KEY], subset)
        return count_distinct([EXPERIMENT_KEY, key], subset) > experiment_count

    def has_section(keys: Iterable[str], section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in keys)

    name_keys = (*MODEL_KEYS, FEATURE_KEY, EXPERIMENT_KEY)
    selected = list(name_keys)
    candidates = dict.fromkeys(key for config in configs for key in config if key not in name_keys)
    for key in sorted(candidates, key=lambda key: not all(key in config for config in configs)):
        section, dot, _ = key.partition(".")
        subset = [config for config in configs if not dot or has_section(config, section)]
        is_implied = (
            dot and key not in ("net.hidden", "net.context") and has_section(selected, section)
        )
        is_required = count_distinct([*selected, key]) > count_distinct(selected)
        if is_required or (is_varying(key, subset) and not is_implied):
            selected.append(key)
    return selected[len(name_keys) :]
