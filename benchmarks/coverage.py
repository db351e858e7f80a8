"""The coverage of `report`'s intervals, and its rate of false verdicts, by simulation.

A report has four pairs of equal systems, on two tasks and their mean. An item is correct with a
probability of 60%, plus random effects of the speaker, of the speaker with that system, of the
seed and of the run. Both tasks share the last two.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from mtlspeech.scoring.intervals import (
    RunStatistics,
    average_estimates,
    estimate_gain,
    estimate_metric,
)
from mtlspeech.scoring.metrics import SUPPORT, Sums
from mtlspeech.tasks.classification import CORRECT
from mtlspeech.tasks.utterance_classification import UtteranceClassification
from mtlspeech.utils.console import build_table, stdout

METRIC = UtteranceClassification.get_metrics()["unweighted_accuracy"]
TRUE_ACCURACY, SPEAKER_STD, INTERACTION_STD = 0.6, 0.08, 0.03
TASKS = ("first", "second")
CLASS_SIZES = (20, 10, 10)  # items per speaker
PAIR_COUNT, REPORT_COUNT = 4, 1000


class Scenario(NamedTuple):
    speaker_count: int
    fold_count: int
    seed_count: int
    seed_std: float
    run_std: float
    official_split: bool = False
    """Whether every fold tests the same speakers."""
    missing_run_count: int = 0
    """The runs that each system's last seed has not finished."""


SCENARIOS = (
    Scenario(10, 1, 1, 0, 0),
    Scenario(10, 1, 3, 0.02, 0),
    Scenario(10, 5, 1, 0, 0.02),
    Scenario(45, 5, 1, 0, 0.02),
    Scenario(45, 5, 2, 0.01, 0.02),
    Scenario(45, 5, 3, 0, 0),
    Scenario(45, 5, 3, 0.03, 0.02),
    Scenario(24, 1, 5, 0.03, 0),
    Scenario(24, 5, 1, 0, 0.02, official_split=True),
    Scenario(45, 5, 2, 0, 0.02, missing_run_count=4),
    Scenario(45, 1, 1, 0, 0.02),
)


def simulate_reports(scenario: Scenario, report_count: int) -> list[float]:
    """Return the coverage of scores and of gains, and the rate of reports with a false verdict."""
    rng = np.random.default_rng(0)
    score_covered, gain_covered, has_false_verdict = [], [], []
    for _ in range(report_count):
        speaker_effects = rng.normal(0, SPEAKER_STD, (len(TASKS), scenario.speaker_count))
        gains = []
        for _ in range(PAIR_COUNT):
            system, baseline = (_simulate_system(scenario, speaker_effects, rng) for _ in range(2))
            score = estimate_metric(system[TASKS[0]], METRIC)
            score_covered.append(abs(score.value - TRUE_ACCURACY) <= score.compute_margin())
            task_gains = [estimate_gain(system[t], baseline[t], METRIC, t) for t in TASKS]
            gains += [*task_gains, average_estimates(task_gains)]
        gain_covered += [abs(gain.value) <= gain.compute_margin() for gain in gains]
        has_false_verdict.append(any(abs(g.value) > g.compute_margin(len(gains)) for g in gains))
    return [float(np.mean(flags)) for flags in (score_covered, gain_covered, has_false_verdict)]


def _simulate_system(
    scenario: Scenario, speaker_effects: np.ndarray, rng: np.random.Generator
) -> dict[str, list[RunStatistics]]:
    """Return each task's runs, for `[tasks, speakers]` effects."""
    interactions = rng.normal(0, INTERACTION_STD, speaker_effects.shape)
    accuracies = TRUE_ACCURACY + speaker_effects + interactions
    seed_effects = rng.normal(0, scenario.seed_std, scenario.seed_count)
    runs: dict[str, list[RunStatistics]] = {task: [] for task in TASKS}
    grid = list(product(range(scenario.seed_count), range(scenario.fold_count)))
    for seed, fold in grid[: len(grid) - scenario.missing_run_count]:
        run_effect = seed_effects[seed] + rng.normal(0, scenario.run_std)
        indices = slice(None) if scenario.official_split else slice(fold, None, scenario.fold_count)
        speakers = [f"{index:02}" for index in range(scenario.speaker_count)[indices]]
        for task, task_accuracies in zip(TASKS, accuracies, strict=True):
            sums = _sample_sums(task_accuracies[indices] + run_effect, rng)
            runs[task].append(RunStatistics(seed, fold, speakers, sums))
    return runs


def _sample_sums(accuracies: np.ndarray, rng: np.random.Generator) -> Sums:
    sums = np.zeros((len(accuracies), 2, len(CLASS_SIZES)))
    sums[:, SUPPORT] = CLASS_SIZES
    sums[:, CORRECT] = rng.binomial(CLASS_SIZES, accuracies.clip(0, 1)[:, None])
    return sums


def main() -> None:
    table = build_table()
    for heading in ("scenario", "scores\ncovered", "gains\ncovered", "false\nverdict"):
        table.add_column(heading, justify="right")
    for scenario in SCENARIOS:
        rates = simulate_reports(scenario, REPORT_COUNT)
        table.add_row(" ".join(map(str, scenario)), *(f"{100 * rate:.1f}" for rate in rates))
    fields = ", ".join(Scenario._fields)
    stdout.print(f"In % of {REPORT_COUNT:,} reports. A scenario is: {fields}", table)


if __name__ == "__main__":
    main()
