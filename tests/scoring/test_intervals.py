from collections import Counter

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, f1_score

from benchmarks.coverage import Scenario, simulate_reports
from mtlspeech.scoring.intervals import (
    RunStatistics,
    average_estimates,
    estimate_gain,
    estimate_metric,
    select_replicate_unit,
)
from mtlspeech.scoring.metrics import SUPPORT
from mtlspeech.tasks.classification import ACCURACY, CORRECT, count_predictions
from mtlspeech.tasks.utterance_classification import UtteranceClassification

CORRECT_COUNTS = np.array([61, 55, 72, 68, 49, 66, 58, 70])
ERROR_RATE = ACCURACY._replace(higher_is_better=False, bounds=(0, np.inf))


def build_run(correct_counts, seed=0, fold=0):
    """Return statistics for speakers with `correct_counts` out of 100 items."""
    sums = np.zeros((len(correct_counts), 2, 1))
    sums[:, SUPPORT, 0], sums[:, CORRECT, 0] = 100, correct_counts
    return RunStatistics(seed, fold, list("abcdefgh"[: len(correct_counts)]), sums)


def get_margin(t_test, confidence_level=0.95):
    return np.diff(t_test.confidence_interval(confidence_level))[0] / 2


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_estimates_over_pooled_speakers_equal_scikit_learn_scores():
    columns = np.random.default_rng(0).integers([[6], [4], [5]], size=(3, 200)).astype(str)
    statistics = count_predictions(Counter(zip(*columns.tolist(), strict=True)))
    runs = [RunStatistics(0, 0, statistics.speakers, statistics.sums)]
    metrics, (_, labels, predictions) = UtteranceClassification.get_metrics(), columns
    assert estimate_metric(runs, metrics["macro_f1"]).value == pytest.approx(
        f1_score(labels, predictions, average="macro")
    )
    assert estimate_metric(runs, metrics["unweighted_accuracy"]).value == pytest.approx(
        balanced_accuracy_score(labels, predictions)
    )


def test_one_run_with_equal_item_counts_gives_t_test_intervals():
    baseline_counts = CORRECT_COUNTS - [3, 1, 4, 1, 5, 0, 2, 6]
    score = estimate_metric([build_run(CORRECT_COUNTS)], ACCURACY)
    assert score.value == pytest.approx(CORRECT_COUNTS.mean() / 100)
    one_sample_test = stats.ttest_1samp(CORRECT_COUNTS / 100, 0)
    assert score.compute_margin() == pytest.approx(get_margin(one_sample_test))
    gain = estimate_gain([build_run(CORRECT_COUNTS)], [build_run(baseline_counts)], ACCURACY)
    paired_test = stats.ttest_rel(CORRECT_COUNTS / 100, baseline_counts / 100)
    assert gain.compute_margin() == pytest.approx(get_margin(paired_test))
    assert gain.compute_margin(10) == pytest.approx(get_margin(paired_test, 0.995))


def test_interval_is_clipped_to_the_bounds_of_the_metric():
    counts = np.array([100, 100, 100, 100, 60])
    low, high = stats.ttest_1samp(counts / 100, 0).confidence_interval()
    assert high > 1
    for metric, expected in ((ACCURACY, (low, 1)), (ERROR_RATE, (low, high))):
        interval = estimate_metric([build_run(counts)], metric).compute_interval()
        assert interval == pytest.approx(expected)


def test_gain_is_positive_for_an_improvement_in_either_direction():
    runs, baseline_runs = [build_run([100, 100, 100, 100, 60])], [build_run([0] * 5)]
    low, high = stats.ttest_1samp([1, 1, 1, 1, 0.6], 0).confidence_interval()
    for metric, expected in (
        (ACCURACY, (low, 1)),
        (ACCURACY._replace(higher_is_better=False), (-1, -low)),
        (ERROR_RATE, (-high, -low)),
    ):
        interval = estimate_gain(runs, baseline_runs, metric).compute_interval()
        assert interval == pytest.approx(expected)


@pytest.mark.parametrize("metric", [ERROR_RATE, ACCURACY._replace(scale=1)])
def test_metrics_of_different_direction_or_scale_have_no_mean(metric):
    runs = [build_run(CORRECT_COUNTS)]
    estimates = [estimate_metric(runs, ACCURACY), estimate_metric(runs, metric)]
    assert average_estimates(estimates) is None


@pytest.mark.parametrize("unit", ["seed", "fold"])
def test_repeated_speaker_counts_once(unit):
    single = estimate_metric([build_run(CORRECT_COUNTS)], ACCURACY)
    repeated = estimate_metric([build_run(CORRECT_COUNTS, **{unit: n}) for n in range(5)], ACCURACY)
    assert repeated.speaker_count == 8
    assert repeated.compute_margin() == pytest.approx(single.compute_margin())


def test_variance_between_seeds_widens_the_interval_of_a_gain():
    runs, baseline_runs = (
        [build_run(CORRECT_COUNTS + shift, seed) for seed, shift in enumerate(shifts)]
        for shifts in ([8, 0, 4], [-3, 3, 0])
    )
    expected = get_margin(stats.ttest_ind([0.08, 0, 0.04], [-0.03, 0.03, 0]))
    margin = estimate_gain(runs, baseline_runs, ACCURACY).compute_margin()
    assert margin == pytest.approx(expected, rel=0.1)
    assert estimate_gain(runs, baseline_runs[2:], ACCURACY).compute_margin() > expected


def test_folds_are_the_replicates_unless_two_seeds_cover_them():
    def build_fold_run(fold, seed):
        correct_counts = CORRECT_COUNTS[2 * fold :][:2] + [0, 9, -9, 3][fold]
        return build_run(correct_counts, seed, fold)._replace(speakers=[f"{fold}a", f"{fold}b"])

    one_seed = [build_fold_run(fold, seed=0) for fold in range(4)]
    expected = estimate_metric(one_seed, ACCURACY).compute_margin()
    seed_per_fold = [build_fold_run(fold, seed=fold) for fold in range(4)]
    for runs in ([*one_seed, build_fold_run(0, seed=1)], seed_per_fold):
        assert estimate_metric(runs, ACCURACY).compute_margin() == pytest.approx(expected)
    two_seeds = one_seed + [build_fold_run(fold, seed=1) for fold in range(4)]
    assert select_replicate_unit(two_seeds, one_seed) == "fold"


def test_four_speakers_give_no_interval():
    runs = [build_run(CORRECT_COUNTS[:4], seed) for seed in range(9)]
    assert estimate_metric(runs, ACCURACY).compute_margin() is None


@pytest.mark.parametrize("scenario", [Scenario(10, 1, 3, 0.03, 0), Scenario(20, 5, 1, 0, 0.03)])
def test_coverage_and_false_verdict_rate_are_near_nominal(scenario):
    score_coverage, gain_coverage, false_verdict_rate = simulate_reports(scenario, report_count=150)
    assert 0.93 < score_coverage < 0.995
    assert 0.93 < gain_coverage < 0.99
    assert false_verdict_rate < 0.07
