"""A metric over several runs, with a confidence interval that covers speakers and training.

Speakers are resampled by the jackknife. An estimate keeps each speaker's influence, so a
difference of two estimates is paired by speaker, and a mean of tasks is a weighted sum.

    margin^2 = t_speakers^2 V_speakers + max(0, t_replicates^2 V_replicates
                                                - t_speakers^2 V_interactions)
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from mtlspeech.scoring.metrics import Metric, Sums

MIN_SPEAKERS = 5
SIGNIFICANCE_LEVEL = 0.05
ReplicateUnit = Literal["seed", "fold"]
Key = TypeVar("Key", bound=Hashable)


class RunStatistics(NamedTuple):
    """One run's statistics on one task."""

    seed: int
    fold: int
    speakers: Sequence[str]
    sums: Sums
    """`[speakers, sums, columns]`"""


class SpeakerKey(NamedTuple):
    population: str
    """Equal for the tasks that share speakers, which are resampled together."""
    id: str


class Replicate(NamedTuple):
    """An independent training: a seed of one system, or a fold, which all systems share."""

    group: Literal["system", "baseline", "folds"]
    number: int


@dataclass(frozen=True)
class Estimate:
    """A value with its influences. The squares of each mapping's values sum to a variance."""

    value: float
    metric: Metric
    """Gives the direction, bounds and display scale."""
    by_speaker: Mapping[SpeakerKey, float]
    by_replicate: Mapping[Replicate, float]
    by_interaction: Mapping[tuple[Replicate, SpeakerKey], float]
    """The noise that both `by_speaker` and `by_replicate` include."""
    is_gain: bool = False
    """Whether it is a difference of two scores, signed so that positive is better."""

    @property
    def speaker_count(self) -> int:
        """The size of the smallest population."""
        return min(Counter(speaker.population for speaker in self.by_speaker).values())

    def compute_margin(self, comparison_count: int = 1) -> float | None:
        """Return the half-width of a 95% interval, or None with fewer than `MIN_SPEAKERS`.

        It is Bonferroni-corrected for `comparison_count`. Each variance component has its own
        Student's t (Banerjee 1961), as Satterthwaite's undercovers when a few seeds agree.
        """
        from scipy.special import stdtrit  # slow to import

        def compute_t(degrees_of_freedom: float) -> float:
            return float(stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / comparison_count / 2))

        if self.speaker_count < MIN_SPEAKERS:
            return None
        sizes = Counter(speaker.population for speaker in self.by_speaker)
        t_values = {population: compute_t(size - 1) for population, size in sizes.items()}
        squared_margin = sum(
            (t_values[speaker.population] * influence) ** 2
            for speaker, influence in self.by_speaker.items()
        )
        if self.by_replicate:
            counts = Counter(replicate.group for replicate in self.by_replicate).values()
            degrees = sum(1 / n for n in counts) ** 2 / sum(1 / n**2 / (n - 1) for n in counts)
            variance = sum(influence**2 for influence in self.by_replicate.values())
            interaction_term = sum(
                (t_values[speaker.population] * influence) ** 2
                for (_, speaker), influence in self.by_interaction.items()
            )
            squared_margin += max(0, compute_t(degrees) ** 2 * variance - interaction_term)
        minimum, maximum = self.metric.bounds
        return min(maximum - minimum, math.sqrt(squared_margin))

    def compute_interval(self, comparison_count: int = 1) -> tuple[float, float] | None:
        """Return the value plus and minus the margin, clipped to the possible range."""
        if (margin := self.compute_margin(comparison_count)) is None:
            return None
        minimum, maximum = self.metric.bounds
        if self.is_gain:
            minimum, maximum = minimum - maximum, maximum - minimum
        return max(minimum, self.value - margin), min(maximum, self.value + margin)


def estimate_metric(
    runs: Sequence[RunStatistics], metric: Metric, population: str = ""
) -> Estimate:
    """Score all speakers together, after averaging each one's sums over the runs."""
    return _run_jackknife(runs, metric, population, select_replicate_unit(runs))


def estimate_gain(
    runs: Sequence[RunStatistics],
    baseline_runs: Sequence[RunStatistics],
    metric: Metric,
    population: str = "",
) -> Estimate:
    """Return the improvement of `runs` over `baseline_runs`, which tested the same speakers."""
    unit = select_replicate_unit(runs, baseline_runs)
    seed_counts = len(_find_complete_seeds(runs)), len(_find_complete_seeds(baseline_runs))
    # A system with one seed is assumed to vary as much as one seed of the other system.
    inflation = math.sqrt(1 + max(seed_counts)) if unit == "seed" and min(seed_counts) < 2 else 1
    score = _run_jackknife(runs, metric, population, unit, "system", inflation)
    baseline_score = _run_jackknife(baseline_runs, metric, population, unit, "baseline", inflation)
    sign = 1 if metric.higher_is_better else -1
    return replace(_sum_estimates([score, baseline_score], [sign, -sign]), is_gain=True)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate | None:
    """Return the mean, or None if the metrics differ in scale or direction."""
    metrics = [estimate.metric for estimate in estimates]
    if len({(metric.scale, metric.higher_is_better) for metric in metrics}) != 1:
        return None
    mean = _sum_estimates(estimates, [1 / len(estimates)] * len(estimates))
    minima, maxima = zip(*(metric.bounds for metric in metrics), strict=True)
    return replace(mean, metric=mean.metric._replace(bounds=(min(minima), max(maxima))))


def select_replicate_unit(*systems: Sequence[RunStatistics]) -> ReplicateUnit:
    """Return what measures the training variance: the seeds if they suffice, or else the folds."""
    seed_counts = [len(_find_complete_seeds(runs)) for runs in systems]
    has_one_fold = len({run.fold for runs in systems for run in runs}) == 1
    return "seed" if has_one_fold or min(seed_counts) >= 2 or max(seed_counts) >= 3 else "fold"


def _find_complete_seeds(runs: Sequence[RunStatistics]) -> set[int]:
    """Return the seeds that ran on every fold."""
    fold_count = len({run.fold for run in runs})
    run_counts = Counter(run.seed for run in runs)
    return {seed for seed, run_count in run_counts.items() if run_count == fold_count}


class _ReplicateTable(NamedTuple):
    replicates: list[int]
    speakers: list[str]
    sums: Sums
    """`[replicates, speakers, sums, columns]`, averaged over the runs in each cell."""
    mask: NDArray[np.float64]
    """`[replicates, speakers]`: 1 where the speaker was tested, and otherwise 0."""

    @classmethod
    def from_runs(cls, runs: Sequence[RunStatistics], unit: ReplicateUnit) -> Self:
        replicates = sorted({getattr(run, unit) for run in runs})
        speakers = sorted({speaker for run in runs for speaker in run.speakers})
        sums = np.zeros((len(replicates), len(speakers), *runs[0].sums.shape[1:]))
        run_counts = np.zeros(sums.shape[:2])
        for run in runs:
            cells = replicates.index(getattr(run, unit)), np.searchsorted(speakers, run.speakers)
            sums[cells] += run.sums
            run_counts[cells] += 1
        mean_sums = sums / run_counts.clip(1)[..., None, None]
        return cls(replicates, speakers, mean_sums, run_counts.clip(0, 1))

    @property
    def speaker_sums(self) -> Sums:
        """`[speakers, sums, columns]`, averaged so that a repeated speaker counts once."""
        means: Sums = self.sums.sum(axis=0) / self.mask.sum(axis=0)[:, None, None]
        return means


def _run_jackknife(
    runs: Sequence[RunStatistics],
    metric: Metric,
    population: str,
    unit: ReplicateUnit,
    role: Literal["system", "baseline"] = "system",
    inflation: float = 1,
) -> Estimate:
    """Estimate `metric`. `inflation` multiplies the influences of the replicates."""
    table = _ReplicateTable.from_runs(runs, unit)
    totals, speaker_count = table.speaker_sums.sum(axis=0), len(table.speakers)
    leave_one_out = metric.compute(totals - table.speaker_sums)
    influences = leave_one_out.mean() - leave_one_out
    influences *= math.sqrt((speaker_count - 1) / speaker_count)
    by_speaker = {
        SpeakerKey(population, speaker): influence
        for speaker, influence in zip(table.speakers, influences.tolist(), strict=True)
    }
    estimate = Estimate(float(metric.compute(totals)), metric, by_speaker, {}, {})

    if unit == "seed":
        seeds = _find_complete_seeds(runs)
        complete_runs = [run for run in runs if run.seed in seeds]
        table = _ReplicateTable.from_runs(complete_runs or runs[:1], unit)
    if speaker_count < 2 or len(table.replicates) < 2:
        return estimate
    if table.mask.mean() > 1 / 2:
        numbers, cells = table.replicates, inflation * _compute_cell_influences(table, metric)
        row_sums = cells.sum(axis=1)
    else:  # speakers are nested in folds, so their influences include the fold's effect
        fold_indices, speaker_folds = np.unique(table.mask.argmax(axis=0), return_inverse=True)
        numbers = [table.replicates[index] for index in fold_indices.tolist()]
        cells = np.eye(len(numbers))[:, speaker_folds] * influences
        correction = math.sqrt((1 - 1 / speaker_count) / (1 - 1 / max(2, len(numbers))))
        row_sums = cells.sum(axis=1) * correction
    keys = [Replicate(role if unit == "seed" else "folds", number) for number in numbers]
    by_replicate = dict(zip(keys, row_sums.tolist(), strict=True)) if len(keys) > 1 else {}
    by_interaction = {
        (keys[row], SpeakerKey(population, table.speakers[column])): float(cells[row, column])
        for row, column in np.argwhere(cells).tolist()
    }
    return replace(estimate, by_replicate=by_replicate, by_interaction=by_interaction)


def _compute_cell_influences(table: _ReplicateTable, metric: Metric) -> NDArray[np.float64]:
    """Return `[replicates, speakers]` score changes when a cell replaces its speaker's mean.

    They are scaled as in a two-way analysis of variance: by `1 / sqrt(r (r - 1))` for a mean of r
    replicates, and by `sqrt(n / (n - 1))` for the degrees of freedom of n speakers.
    """
    speaker_sums, r, n = table.speaker_sums, table.mask.sum(axis=0), len(table.speakers)
    totals = speaker_sums.sum(axis=0)
    deviations = (table.sums - speaker_sums) * table.mask[..., None, None]
    changes = metric.compute(totals + deviations) - metric.compute(totals)
    scaled: NDArray[np.float64] = changes * np.sqrt(n / max(1, n - 1) / (r * (r - 1)).clip(1))
    return scaled


def _sum_estimates(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Return the weighted sum, with the `metric` and `is_gain` of the first estimate."""

    def sum_influences(mappings: Iterable[Mapping[Key, float]]) -> dict[Key, float]:
        totals: dict[Key, float] = {}
        for mapping, weight in zip(mappings, weights, strict=True):
            for key, influence in mapping.items():
                totals[key] = totals.get(key, 0) + weight * influence
        return totals

    return replace(
        estimates[0],
        value=sum(weight * e.value for e, weight in zip(estimates, weights, strict=True)),
        by_speaker=sum_influences(estimate.by_speaker for estimate in estimates),
        by_replicate=sum_influences(estimate.by_replicate for estimate in estimates),
        by_interaction=sum_influences(estimate.by_interaction for estimate in estimates),
    )
