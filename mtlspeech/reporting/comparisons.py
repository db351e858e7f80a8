"""Pairs of systems to compare, their verdicts, and the commands that train a missing baseline."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import yaml

from mtlspeech.errors import InputError
from mtlspeech.reporting.systems import System, add_task_mean, format_setting
from mtlspeech.runs.directory import Run
from mtlspeech.runs.results import get_result_type
from mtlspeech.scoring.intervals import MIN_SPEAKERS, Estimate, estimate_gain
from mtlspeech.utils.console import format_command

# The effect that a pair measures, as written to `comparisons.csv`.
SHARING, DROPOUT, BASELINE = "sharing", "dropout", "baseline"
SHARING_AND_DROPOUT = "sharing plus dropout"
BETTER, WORSE = "better", "worse"
GAIN_TOLERANCE = 1e-12  # rounding error must not give a verdict when the margin is zero
Overrides = dict[str, str]


@dataclass(frozen=True)
class Pair:
    system: System
    baseline: System
    folds: frozenset[int]

    @classmethod
    def from_common_folds(cls, system: System, baseline: System) -> "Pair":
        return cls(system, baseline, frozenset(system.folds & baseline.folds))

    @cached_property
    def gains(self) -> dict[str, Estimate]:
        """By comparable task, then their mean if every task is comparable."""
        tasks = self.system.tasks.keys()
        gains = {task: self._estimate_gain(task) for task in tasks if self._is_comparable(task)}
        is_complete = gains.keys() == tasks == self.baseline.tasks.keys()
        return add_task_mean(gains) if is_complete else gains

    def _is_comparable(self, task: str) -> bool:
        """Return whether both systems have `task`, with the same type and test items."""
        system, baseline, folds = self.system, self.baseline, self.folds
        return (
            bool(folds)
            and task in baseline.tasks
            and get_result_type(system.tasks[task]) is get_result_type(baseline.tasks[task])
            and _get_support(system, task, folds) == _get_support(baseline, task, folds)
        )

    def _estimate_gain(self, task: str) -> Estimate:
        system, baseline, result = self.system, self.baseline, self.system.tasks[task]
        columns = sorted({*system.get_columns(task), *baseline.get_columns(task)})
        return estimate_gain(
            system.select_statistics(task, columns, self.folds),
            baseline.select_statistics(task, columns, self.folds),
            get_result_type(result).get_metrics(columns)[result.metric],
            system.find_population(task),
        )


class DropoutControl(NamedTuple):
    """A `w` network's gain over the paper's separate networks, and its two components."""

    total: Pair
    dropout: Pair
    sharing: Pair


@dataclass(frozen=True)
class Comparisons:
    pairs: dict[Pair, str]
    """The pairs that get verdicts, with the effect that each measures."""
    controls: Sequence[DropoutControl] = ()
    unpaired_systems: Sequence[System] = ()
    """Shared networks whose separate counterparts did not run."""

    @cached_property
    def verdict_count(self) -> int:
        """The number of comparisons for the Bonferroni correction, at least 1."""
        gains = (gain for pair in self.pairs for gain in pair.gains.values())
        return max(1, sum(gain.speaker_count >= MIN_SPEAKERS for gain in gains))

    def get_verdict(self, gain: Estimate) -> str:
        if (margin := gain.compute_margin(self.verdict_count)) is None:
            return f"too few speakers ({gain.speaker_count})"
        if abs(gain.value) <= margin + GAIN_TOLERANCE:
            return "not distinguishable"
        direction = BETTER if gain.value > 0 else WORSE
        return direction if gain.by_replicate else f"{direction}, in this one run"


def compare_with_counterparts(systems: Sequence[System]) -> Comparisons:
    """Pair each shared network with the separate networks that have its other settings."""
    pairs, controls, unpaired_systems = {}, [], []
    for system in systems:
        if not system.settings.get("net.shared") or len(system.tasks) < 2:
            continue
        without_dropout = system.settings["net.without_dropout"]
        counterpart = _find_separate_system(system, systems, without_dropout)
        with_dropout = _find_separate_system(system, systems, []) if without_dropout else None
        if baseline := counterpart or with_dropout:
            effect = SHARING if counterpart else SHARING_AND_DROPOUT
            pairs[Pair.from_common_folds(system, baseline)] = effect
        if not counterpart:
            unpaired_systems.append(system)
        elif with_dropout and (folds := system.folds & counterpart.folds & with_dropout.folds):
            members = (system, with_dropout), (counterpart, with_dropout), (system, counterpart)
            controls.append(DropoutControl(*(Pair(*pair, frozenset(folds)) for pair in members)))
    return Comparisons(pairs, controls, unpaired_systems)


def compare_with_baselines(systems: Sequence[System], filters: Sequence[str]) -> Comparisons:
    """Pair each system with the most similar one that matches all `key=value` `filters`."""
    baselines = _select_baselines(systems, filters)
    pairs = {}
    for system in systems:
        if system not in baselines:
            distances = [len(_find_differing_keys(b.settings, system.settings)) for b in baselines]
            nearest = baselines[distances.index(min(distances))]
            pairs[Pair.from_common_folds(system, nearest)] = BASELINE
    return Comparisons(pairs)


def _select_baselines(systems: Sequence[System], filters: Sequence[str]) -> list[System]:
    baselines = list(systems)
    for key, _, text in (setting.partition("=") for setting in filters):
        candidates = (key, f"{key}.name", f"{key}.corpus")
        full_key = next((k for k in candidates if any(k in s.settings for s in systems)), None)
        if full_key is None:
            raise InputError(f"--baseline {key}: no run has this setting; try net=NAME")
        choices = dict.fromkeys(format_setting(s.settings.get(full_key)) for s in baselines)
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            value = text
        baselines = [s for s in baselines if s.settings.get(full_key) in (text, value)]
        if not baselines:
            raise InputError(
                f"--baseline {key}={text}: no run matches; the values are {', '.join(choices)}"
            )
    return baselines


def _find_separate_system(
    system: System, systems: Sequence[System], without_dropout: object
) -> System | None:
    expected = system.settings | {"net.shared": False, "net.without_dropout": without_dropout}
    matches = (s for s in systems if _find_differing_keys(s.settings, expected) <= {"net.name"})
    return next(matches, None)


def _find_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    return {key for key in {**first, **second} if first.get(key) != second.get(key)}


def _get_support(system: System, task: str, folds: Collection[int]) -> dict[int, object]:
    return {
        run.results.fold: statistics.support
        for run, statistics in zip(system.runs, system.statistics[task], strict=True)
        if run.results.fold in folds
    }


def format_counterpart_commands(systems: Sequence[System]) -> list[str]:
    """Return commands that train the separate counterparts: one, if their jobs form a grid.

    Runs of the first release did not store their overrides, and get no command.
    """
    systems = [system for system in systems if all(run.outcome for run in system.runs)]
    jobs = [job for system in systems for job in _build_counterpart_jobs(system)]
    sweeps = {(is_outdated(system), system.runs[0].directory.parent) for system in systems}
    if len(sweeps) == 1 and math.prod(map(len, _build_grid(jobs).values())) == len(jobs):
        return [_format_sweep_command(systems[0], jobs)]
    return [_format_sweep_command(system, _build_counterpart_jobs(system)) for system in systems]


def get_sharing_override(run: Run, shared: bool) -> str:
    """Return the override that selects the shared or the separate form of the run's network."""
    if preset := re.fullmatch(r"(w?s)prop([34])", run.results.net):
        return f"net={preset[1]}{'prop' if shared else 'ref'}{preset[2]}"
    return f"net.shared={format_setting(shared)}"


def is_outdated(system: System) -> bool:
    """Return whether the system was trained by another `TRAINING_VERSION`."""
    return not system.runs[0].is_current_version


def _build_counterpart_jobs(system: System) -> list[Overrides]:
    jobs = []
    for run in system.runs:
        overrides = run.outcome.overrides if run.outcome else []
        overrides = [*overrides, f"fold={run.results.fold}", f"seed={run.results.seed}"]
        for shared in (False, True) if is_outdated(system) else (False,):
            job_overrides = [*overrides, get_sharing_override(run, shared)]
            jobs.append(dict(override.partition("=")[::2] for override in job_overrides))
    return jobs


def _build_grid(jobs: Sequence[Overrides]) -> dict[str, list[str | None]]:
    """Return each key's distinct values, with None for a job that lacks the key."""
    keys = dict.fromkeys(key for job in jobs for key in job)
    return {key: list(dict.fromkeys(job.get(key) for job in jobs)) for key in keys}


def _format_sweep_command(system: System, jobs: Sequence[Overrides]) -> str:
    run = system.runs[0]
    flags = run.outcome.flags if run.outcome else []
    arguments = ["-m", *(flag for flag in flags if flag not in ("-m", "--multirun"))]
    for key, values in _build_grid(jobs).items():
        if len(values) == 1 and (path := re.fullmatch(r"'([\w./-]+)'", values[0] or "")):
            values = [path[1]]  # the shell would quote the stored quotation marks again
        override = f"{key}={','.join(filter(None, values))}"
        arguments.append(override.removesuffix("=") if key.startswith("~") else override)
    if not is_outdated(system):
        arguments.append(f"hydra.sweep.dir={run.directory.parent}")
    return format_command("train", arguments)
