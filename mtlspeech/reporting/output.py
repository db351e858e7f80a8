"""The files of a report directory."""

from collections.abc import Iterator
from pathlib import Path

from mtlspeech.reporting.comparisons import DROPOUT, SHARING, SHARING_AND_DROPOUT
from mtlspeech.reporting.figures import (
    plot_gains,
    plot_gradient_cosines,
    plot_learning_curves,
    render_svg,
)
from mtlspeech.reporting.formats import format_html, format_latex, format_markdown
from mtlspeech.reporting.sections import Report
from mtlspeech.reporting.systems import TASK_MEAN
from mtlspeech.runs.results import read_curves
from mtlspeech.scoring.intervals import SIGNIFICANCE_LEVEL, Estimate
from mtlspeech.utils.csv_files import save_rows
from mtlspeech.utils.storage import open_atomic

HTML_FILE = "report.html"
FIGURE_TITLES = {
    "differences.svg": "Gains, with their intervals",
    "curves.svg": "Learning curves: each run, and their mean until the first one stops",
    "cosines.svg": "Cosine similarity of the tasks' trunk gradients",
}
ESTIMATE_HEADER = ("value", "low", "high", "level", "speakers")
SCORE_KEYS = ("split", "system", "feat", "task", "score", "class")
SCORE_HEADER = (*SCORE_KEYS, *ESTIMATE_HEADER, "seeds", "folds")
COMPARISON_HEADER = ("split", "system", "against", "measures", "task", *ESTIMATE_HEADER, "verdict")


def save_report(report: Report, output_directory: Path) -> None:
    """Write the HTML, Markdown, LaTeX, SVG and CSV files, replacing those of a previous report."""
    sections, images = report.summary + report.details, _render_figures(report)
    texts = {
        "report.md": format_markdown(sections, list(images)),
        "report.tex": format_latex(sections),
        HTML_FILE: format_html(report, {FIGURE_TITLES[name]: svg for name, svg in images.items()}),
    }
    for name in FIGURE_TITLES.keys() - images.keys():
        (output_directory / name).unlink(missing_ok=True)
    contents = {name: text.encode(errors="replace") for name, text in texts.items()} | images
    for name, content in contents.items():
        with open_atomic(output_directory / name) as file:
            file.write(content)
    save_rows(output_directory / "scores.csv", SCORE_HEADER, _build_score_rows(report))
    save_rows(output_directory / "comparisons.csv", COMPARISON_HEADER, _build_gain_rows(report))


def _render_figures(report: Report) -> dict[str, bytes]:
    """Return SVG by file name, for the figures that have data."""
    curves = {
        system: [read_curves(run.directory) for run in system.runs] for system in report.systems
    }
    figures = {
        "differences.svg": plot_gains(report.comparisons),
        "curves.svg": plot_learning_curves(curves),
        "cosines.svg": plot_gradient_cosines(curves),
    }
    return {name: render_svg(figure) for name, figure in figures.items() if figure}


def _build_score_rows(report: Report) -> Iterator[tuple[object, ...]]:
    for system in report.systems:
        scores = {
            (task, name, ""): score
            for task, by_metric in system.scores.items()
            for name, score in by_metric.items()
        }
        if mean := system.main_scores.get(TASK_MEAN):
            scores[TASK_MEAN, "mean", ""] = mean
        scores |= {
            (task, name, column): score
            for task, by_metric in system.column_scores.items()
            for name, by_column in by_metric.items()
            for column, score in by_column.items()
        }
        prefix = report.split, system.model_name, system.feature_name
        for key, score in scores.items():
            yield *prefix, *key, *_build_estimate_cells(score), len(system.seeds), len(system.folds)


def _build_gain_rows(report: Report) -> Iterator[tuple[object, ...]]:
    """Yield every gain. A pair that is only in a control has a 95% interval and no verdict."""
    comparisons = report.comparisons
    effects = dict(comparisons.pairs)
    for control in comparisons.controls:
        effects |= zip(control, (SHARING_AND_DROPOUT, DROPOUT, SHARING), strict=True)
    for pair, effect in effects.items():
        has_verdict = pair in comparisons.pairs
        for task, gain in pair.gains.items():
            cells = _build_estimate_cells(gain, comparisons.verdict_count if has_verdict else 1)
            verdict = comparisons.get_verdict(gain) if has_verdict else ""
            yield report.split, pair.system.name, pair.baseline.name, effect, task, *cells, verdict


def _build_estimate_cells(estimate: Estimate, comparison_count: int = 1) -> list[float | None]:
    low, high = estimate.compute_interval(comparison_count) or (None, None)
    confidence_level = 1 - SIGNIFICANCE_LEVEL / comparison_count
    return [estimate.value, low, high, confidence_level, estimate.speaker_count]
