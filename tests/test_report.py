import json
import os
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import yaml
from scipy import stats

from mtlspeech.reporting.figures import plot_gains, plot_learning_curves
from mtlspeech.reporting.sections import Report, build_evaluation_sections
from mtlspeech.reporting.tables import FinishedRun, render_score_table
from mtlspeech.runs.identity import TRAINING_VERSION
from mtlspeech.runs.results import read_curves, save_curves
from mtlspeech.scoring.metrics import SUPPORT, Metric, Statistics
from mtlspeech.tasks import base
from mtlspeech.utils.console import stdout
from mtlspeech.utils.csv_files import save_rows
from tests.helpers import read_json, read_rows, run_command, run_train, write_text

STORED_SWEEP = Path(__file__).parent / "stored/sweep-format-1"
CLASSES = ("=1+1", "<img src=x onerror=alert(1)>", r"50%_\input{a}|$b", "슬픔")
PREDICTION_HEADER = ("utterance", "speaker", "label", "predicted")


def copy_run(source, sweep_directory, net, seed, **settings):
    """Copy a run into `sweep_directory` as if it had been trained with other settings."""
    run_directory = sweep_directory / f"{net}-{seed}-{len(list(sweep_directory.iterdir()))}"
    shutil.copytree(source, run_directory, ignore=shutil.ignore_patterns("model", "checkpoints"))
    config = yaml.safe_load((source / "config.yaml").read_bytes()) | settings
    without_dropout = ["emotion"] if net.startswith("w") else []
    config["net"] |= {"name": net, "shared": "prop" in net, "without_dropout": without_dropout}
    write_text(run_directory / "config.yaml", yaml.safe_dump(config))
    results = read_json(source / "results.json") | {"seed": seed}
    write_text(run_directory / "results.json", json.dumps(results))
    return run_directory


@pytest.fixture
def plant_runs(tiny_run, tmp_path):
    """Return a function that writes runs with 200 emotion predictions for each speaker."""

    def write_runs(net, accuracy, seeds=(0, 1, 2), speakers=range(20), **settings):
        for seed in seeds:
            run_directory = copy_run(tiny_run, tmp_path, net, seed, **settings)
            rng = np.random.default_rng([seed, *net.encode()])
            rows = [
                ("u", f"s{speaker}", label, label if rng.random() < accuracy else CLASSES[i - 1])
                for speaker in speakers
                for i, label in list(enumerate(CLASSES)) * 50
            ]
            save_rows(run_directory / "predictions/emotion.csv", PREDICTION_HEADER, rows)

    return write_runs


def run_report(directory, *flags):
    result = run_command("report", directory, "--out", directory / "report", *flags)
    assert result.status == 0, result.err
    return result.out


def read_gains(directory, task="emotion"):
    rows = read_rows(directory / "report/comparisons.csv")
    return {(row["system"], row["against"]): row for row in rows if row["task"] == task}


def test_verdicts_match_planted_accuracies_and_control_components_sum(plant_runs, tmp_path):
    for net, accuracy in {"sref3": 0.6, "sprop3": 0.5, "wsref3": 0.7, "wsprop3": 0.7}.items():
        plant_runs(net, accuracy)
    output, gains = run_report(tmp_path), read_gains(tmp_path)
    assert gains["sprop3", "sref3"]["verdict"] == "worse"
    assert gains["wsprop3", "wsref3"]["verdict"] == "not distinguishable"
    pairs = [("wsprop3", "sref3"), ("wsref3", "sref3"), ("wsprop3", "wsref3")]
    total, dropout, sharing = (float(gains[pair]["value"]) for pair in pairs)
    assert dropout == pytest.approx(0.1, abs=0.02)
    assert total == pytest.approx(dropout + sharing)
    assert "too few speakers (1)" in output  # the tiny phoneme corpus
    assert "Each score: seeds 0, 1, 2 and fold 0" in output


def test_gain_without_control_is_labelled_sharing_plus_dropout(plant_runs, tmp_path):
    plant_runs("sref3", 0.5)
    plant_runs("wsprop3", 0.7)
    assert "wsprop3 against sref3 is sharing plus dropout" in run_report(tmp_path)
    assert read_gains(tmp_path)["wsprop3", "sref3"]["verdict"] == "better"


def test_runs_with_different_settings_are_not_combined(plant_runs, tmp_path):
    for dropout, gain in ((0.1, 0.2), (0.3, -0.2)):
        plant_runs("sref3", 0.5, dropout=dropout)
        plant_runs("sprop3", 0.5 + gain, dropout=dropout)
    plant_runs("sprop3", 0.9, dropout=0.1, patience=3)
    output = run_report(tmp_path)
    assert "sprop3 dropout=0.1 patience=3" in output
    assert "Unless a name says otherwise, patience=10." in output
    assert {pair: row["verdict"] for pair, row in read_gains(tmp_path).items()} == {
        ("sprop3 dropout=0.1", "sref3 dropout=0.1"): "better",
        ("sprop3 dropout=0.3", "sref3 dropout=0.3"): "worse",
    }


def test_duplicate_run_counts_once(plant_runs, tmp_path):
    plant_runs("sref3", 0.5, seeds=[0, 0])
    plant_runs("sprop3", 0.7, seeds=[0, 0])
    run_report(tmp_path)
    assert read_gains(tmp_path)["sprop3", "sref3"]["verdict"] == "better, in this one run"


def test_equal_integer_and_float_settings_are_combined(plant_runs, tmp_path):
    plant_runs("sref3", 0.5, seeds=[0], dropout=0)
    plant_runs("sref3", 0.5, seeds=[1], dropout=0.0)
    assert "Each score: seeds 0, 1 and" in run_report(tmp_path)


def test_each_system_is_paired_with_the_nearest_baseline(plant_runs, tmp_path):
    for dropout in (0.1, 0.3):
        plant_runs("sref3", 0.5, dropout=dropout)
        plant_runs("wsref3", 0.7, dropout=dropout)
    run_report(tmp_path, "--baseline", "net=wsref3")
    assert set(read_gains(tmp_path)) == {
        (f"sref3 dropout={dropout}", f"wsref3 dropout={dropout}") for dropout in (0.1, 0.3)
    }
    result = run_command("report", tmp_path, "--baseline", "net=sref4")
    assert result.status == 1
    assert "the values are sref3, wsref3" in result.err


def test_systems_with_different_test_items_are_not_compared(plant_runs, tmp_path):
    plant_runs("sref3", 0.5)
    plant_runs("sprop3", 0.7, speakers=range(1, 21))
    assert "no emotion on the same items" in run_report(tmp_path)
    assert not read_gains(tmp_path)


def test_confusions_are_summed_over_runs_with_different_classes(tmp_path):
    for seed, pairs in enumerate([["aa", "ac", "cc"], ["bc", "cc"]]):
        run_directory = copy_run(STORED_SWEEP / "run", tmp_path, "sref3", seed)
        rows = [("u", "s", *pair) for pair in pairs]
        save_rows(run_directory / "predictions/emotion.csv", PREDICTION_HEADER, rows)
    (system,) = Report.from_directories([tmp_path]).systems
    assert system.sum_confusions("emotion").tolist() == [[1, 0, 1], [0, 0, 1], [0, 0, 2]]


# A task type that `reporting` has never seen: its metric is unbounded, and lower is better.

MAE = Metric(
    lambda sums: sums[..., 1, 0] / sums[..., SUPPORT, 0],
    "MAE",
    higher_is_better=False,
    bounds=(0, np.inf),
    scale=1,
)
SPEAKER_ERRORS = {
    "sref3": np.array([21.0, 35, 14, 28, 40, 18, 25, 31]),
    "sprop3": np.array([15.0, 24, 11, 20, 27, 14, 16, 25]),
}


class PlantedRegression(base.TaskType):
    name, level = "planted", "utterance"
    column_metrics = {"mae": MAE}

    @classmethod
    def get_metrics(cls, columns=()):
        return {"mae": MAE}

    @classmethod
    def compute_statistics(cls, count_rows):
        rows = sorted(count_rows(base.MAIN_TABLE, *PREDICTION_HEADER[1:]))
        sums = [[[1], [abs(float(label) - float(predicted))]] for _, label, predicted in rows]
        return Statistics([speaker for speaker, _, _ in rows], ["years"], np.array(sums))


@pytest.fixture
def plant_regression(tmp_path, monkeypatch):
    """Return a function that writes two runs in which `regression_tasks` have `SPEAKER_ERRORS`."""
    task_types = [*base.find_components(base.TaskType), PlantedRegression]
    monkeypatch.setattr(base, "find_components", lambda _: task_types)

    def write_runs(*regression_tasks):
        for net, errors in SPEAKER_ERRORS.items():
            run_directory = copy_run(STORED_SWEEP / "run", tmp_path, net, seed=0)
            results = read_json(run_directory / "results.json")
            fields = {"type": "planted", "metric": "mae", "test": {"mae": errors.mean()}}
            rows = [("u", f"s{index}", 50, 50 + error) for index, error in enumerate(errors)]
            for task in regression_tasks:
                results["tasks"][task] = results["tasks"]["emotion"] | fields
                save_rows(run_directory / f"predictions/{task}.csv", PREDICTION_HEADER, rows)
            write_text(run_directory / "results.json", json.dumps(results))
            save_curves(run_directory, {"age/validation_mae": {1: 40.0, 2: 30.0}})
        return Report.from_directories([tmp_path])

    return write_runs


def test_decrease_of_an_unbounded_error_is_a_gain_with_an_unclipped_interval(
    plant_regression, tmp_path
):
    plant_regression("age")
    output, gain = run_report(tmp_path), read_gains(tmp_path, "age")["sprop3", "sref3"]
    low, high = stats.ttest_rel(*SPEAKER_ERRORS.values()).confidence_interval()
    assert [float(gain[key]) for key in ("value", "low", "high")] == pytest.approx([7.5, low, high])
    assert gain["verdict"] == "better, in this one run"
    assert f"+{low:.3f} to +{high:.3f}" in output
    assert "age is mae, lower is better" in output

    rows = [row for row in read_rows(tmp_path / "report/scores.csv") if row["system"] == "sref3"]
    expected = stats.ttest_1samp(SPEAKER_ERRORS["sref3"], 0).confidence_interval()
    assert {
        row["class"]: (float(row["low"]), float(row["high"]))
        for row in rows
        if row["task"] == "age"
    } == dict.fromkeys(["", "years"], pytest.approx(expected))
    page = (tmp_path / "report/report.html").read_text("utf-8")
    assert "emotion: confusions" in page
    assert "age: confusions" not in page

    run_report(tmp_path, "--baseline", "net=sprop3")
    assert read_gains(tmp_path, "age")["sref3", "sprop3"]["verdict"] == "worse, in this one run"


def test_tasks_with_different_scales_have_no_mean_and_separate_units(plant_regression):
    report = plant_regression("age")
    scores, verdicts = report.summary
    assert scores.title.startswith("Test scores, with 95% intervals")
    assert scores.header == ["", "mspec\nemotion (%)", "mspec\nage"]
    assert scores.rows[0][2].startswith("26.500 ±")
    assert [row[2] for row in verdicts.rows] == ["emotion", "age"]

    (run,) = report.systems[0].runs
    with stdout.capture() as capture:
        stdout.print(render_score_table([FinishedRun(run.directory, {}, run.results)]))
    assert all(text in capture.get() for text in ("UA (%)", "MAE", "26.500"))
    assert "in %" not in capture.get()


def test_tasks_with_one_scale_and_direction_have_a_mean(plant_regression):
    scores, verdicts = plant_regression("age", "emotion").summary
    assert scores.header[-1] == "mspec\nmean"
    assert scores.rows[0][-1] == scores.rows[0][-2]  # the mean of two identical tasks
    assert verdicts.rows[-1][2:4] == ["mean", "+7.500"]


def test_figures_use_the_scale_of_the_metric(plant_regression):
    report = plant_regression("age")
    emotion_axes, age_axes = plot_gains(report.comparisons).axes
    assert (emotion_axes.get_xlabel(), age_axes.get_xlabel()) == ("gain in points", "gain")
    assert age_axes.containers[0].lines[0].get_xdata() == pytest.approx([7.5])
    curves = {system: [read_curves(system.runs[0].directory)] for system in report.systems}
    (axes,) = plot_learning_curves(curves).axes
    assert axes.get_ylabel() == "age\nvalidation MAE"
    assert list(axes.lines[-1].get_ydata()) == [40, 30]


def test_evaluation_section_uses_the_scale_of_the_metric(plant_regression):
    system = plant_regression("age").systems[0]
    (section,) = build_evaluation_sections("age", system.tasks["age"], *system.statistics["age"])
    margin = 26.5 - stats.ttest_1samp(SPEAKER_ERRORS["sref3"], 0).confidence_interval().low
    assert section.header == ["score", "value"]
    assert section.rows == [[label, f"26.500 ±{margin:.3f}"] for label in ("MAE", "MAE of years")]


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.sources, self.tags = [], [], set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report_directory(plant_runs, tmp_path):
    plant_runs("sref3", 0.5)
    plant_runs("sprop3", 0.7)
    plant_runs("<script>$x^$", 0.7, seeds=[0])
    run_report(tmp_path)
    return tmp_path / "report"


def test_names_are_escaped_and_the_page_is_self_contained(report_directory):
    page = PageParser((report_directory / "report.html").read_text("utf-8"))
    assert {*CLASSES, "<script>$x^$"} <= set(page.texts)
    assert "script" not in page.tags
    assert [source[:18] for source in page.sources] == ["data:image/svg+xml"] * 3
    rows = read_rows(report_directory / "scores.csv")
    assert {"'=1+1", *CLASSES[1:]} <= {row["class"] for row in rows}
    latex = (report_directory / "report.tex").read_text("utf-8")
    assert r"50\%\_\textbackslash{}input\{a\}\textbar{}\$b" in latex
    markdown = (report_directory / "report.md").read_text("utf-8")
    assert r"| \<img src=x onerror=alert(1)\> |" in markdown


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_renders_every_image(report_directory, tmp_path):
    expression = "[...document.images].map(image => image.naturalWidth > 0)"
    script = f"<script>onload = () => document.title = {expression}</script>"
    html = (report_directory / "report.html").read_text("utf-8")
    page = write_text(tmp_path / "probe.html", html + script)
    flags = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    process = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, text=True)
    assert "<title>true,true,true</title>" in process.stdout


@pytest.mark.parametrize("split", ["test", "validation"])
def test_scores_of_one_run_equal_its_results(tiny_run, tmp_path, split):
    assert run_command("report", tiny_run, "--split", split, "--out", tmp_path).status == 0
    rows = read_rows(tmp_path / "scores.csv")
    scores = {(row["task"], row["score"]): float(row["value"]) for row in rows}
    results = read_json(tiny_run / "results.json")["tasks"]
    expected = {
        (task, name): value
        for task, result in results.items()
        for name, value in result[split].items()
        if (task, name) in scores
    }
    assert len(expected) == 5
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    main_scores = [result[split][result["metric"]] for result in results.values()]
    assert scores["mean of tasks", "mean"] == pytest.approx(np.mean(main_scores))


def test_run_of_the_first_release_is_reported(tiny_run, tmp_path):
    new_files = shutil.ignore_patterns("identity.json", "outcome.json", "curves.csv", "validation")
    run_directory = shutil.copytree(tiny_run, tmp_path / "run", ignore=new_files)
    assert "train the same settings with net=wsref3" in run_report(run_directory)
    result = run_command("report", run_directory, "--split=validation")
    assert "validation/phoneme.csv: missing" in result.err


def test_names_omit_a_setting_that_an_older_release_lacked(tiny_run):
    names = [system.name for system in Report.from_directories([STORED_SWEEP, tiny_run]).systems]
    assert all("code=" in name and "optimizer" not in name for name in names)


def test_sweep_summary_lists_failures_and_a_working_counterpart_command(tiny, tmp_path):
    result = run_train(tmp_path, tiny | {"dropout": "2,0.1", "fold": "0,1"}, "-m")
    assert result.status == 1
    assert result.out.count("failed: dropout=2: should be less") == 2
    (command,) = (line for line in result.out.splitlines() if "-m mtlspeech.train -m" in line)
    result = run_command("train", *shlex.split(command)[3:])
    assert result.status == 0
    assert "Did sharing help?" in result.out
    assert "Missing counterparts" not in result.out
    curves = [read_curves(path.parent) for path in sorted(tmp_path.glob("*/curves.csv"))]
    assert [len(run.get("gradient_cosine/phoneme+emotion", ())) for run in curves] == [2, 2, 0, 0]


def test_counterpart_command_retrains_an_outdated_shared_network(tiny_run, tmp_path):
    with patch("mtlspeech.runs.identity.TRAINING_VERSION", TRAINING_VERSION + 1):
        output = run_command("report", tiny_run, "--out", tmp_path).out
    assert "net=wsref3,wsprop3" in output
    assert "hydra.sweep.dir" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of arbitrary bytes")
def test_root_with_a_non_utf8_name_is_swept_and_reported(tiny, tiny_timit, tmp_path):
    root = shutil.copytree(tiny_timit, tmp_path / os.fsdecode(b"caf\xe9"))
    assert run_train(tmp_path / "sweep", tiny | {"phoneme.root": root}, "-m").status == 0
    assert "Missing counterparts" in run_report(tmp_path / "sweep")


@pytest.mark.parametrize("file_name", ["results.json", "config.yaml", "predictions/emotion.csv"])
def test_error_names_the_damaged_file(tmp_path, file_name):
    write_text(shutil.copytree(STORED_SWEEP / "run", tmp_path / "run") / file_name, "{a: [")
    result = run_command("report", tmp_path)
    assert result.status == 1
    assert f"{Path(file_name).name}: damaged" in result.err


def test_directory_without_runs_is_rejected(tmp_path):
    assert "holds no runs" in run_command("report", tmp_path).err
    assert "no such directory" in run_command("report", tmp_path / "none").err
