"""Figures, drawn without pyplot so that no window or global state is involved."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from mtlspeech.reporting.comparisons import BETTER, SHARING_AND_DROPOUT, WORSE, Comparisons
from mtlspeech.reporting.systems import System
from mtlspeech.reporting.tables import is_percentage
from mtlspeech.runs.results import COSINE, Curves

MAX_ANNOTATED_CLASSES = 12
# matplotlib's default font lacks Korean, Chinese and Japanese, so the others are fallbacks.
FONTS = ("DejaVu Sans", "Noto Sans CJK JP", "NanumGothic", "Malgun Gothic", "Arial Unicode MS")
VERDICT_COLORS = {BETTER: "#14703a", WORSE: "#b3261e"}
LINE_STYLES = ("-", "--", "-.", ":")
SystemCurves = Mapping[System, Sequence[Curves]]
"""The curves of each run of each system."""


class CurveAxis(NamedTuple):
    label: str
    scale: float = 1


@cache
def get_text_style() -> dict[str, Any]:
    """Return the text properties for user-supplied names: fallback fonts, and no mathtext."""
    fonts = [font for font in FONTS if font in get_font_names()]
    return {"parse_math": False, "family": [*fonts, "sans-serif"]}


@contextmanager
def suppress_glyph_warnings() -> Iterator[None]:
    """Ignore matplotlib's warning for each character that no installed font has."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def render_png(figure: Figure) -> bytes:
    return _render_figure(figure, format="png")


def render_svg(figure: Figure) -> bytes:
    """Return a reproducible SVG. Its text stays text, so a browser can supply missing glyphs."""
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        return _render_figure(figure, format="svg", metadata=metadata)


def _render_figure(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with suppress_glyph_warnings():
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def plot_confusions(counts: NDArray[np.int64], classes: Sequence[str], title: str) -> Figure:
    """Plot `[true class, predicted class]` counts, shaded by their fraction of the row."""
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    inches = float(np.clip(0.2 * len(classes), 5, 16))
    figure = Figure(figsize=(inches + 1, inches), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(100 * fractions, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of the true class", shrink=0.8)
    is_annotated = len(classes) <= MAX_ANNOTATED_CLASSES
    rotation = 45 if is_annotated else 90
    axes.set_xticks(range(len(classes)), classes, rotation=rotation, **get_text_style())
    axes.set_yticks(range(len(classes)), classes, **get_text_style())
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(title, **get_text_style())
    if is_annotated:
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=color)
    return figure


def plot_gains(comparisons: Comparisons) -> Figure | None:
    """Return a forest plot with a panel for each task, or None if there are no gains."""
    pairs = [pair for pair in comparisons.pairs if pair.gains]
    if not pairs:
        return None
    tasks = list(dict.fromkeys(task for pair in pairs for task in pair.gains))
    labels = []
    for pair in pairs:
        effect = comparisons.pairs[pair]
        suffix = f": {effect}" if effect == SHARING_AND_DROPOUT else ""
        labels.append(f"{pair.system.name}\nagainst {pair.baseline.name}{suffix}")
    label_inches = 0.3 + 0.075 * max(len(line) for label in labels for line in label.split("\n"))
    size = label_inches + 2.5 * len(tasks), 1.1 + 0.45 * len(pairs)
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    for axes, task in zip(panels, tasks, strict=True):
        axes.axvline(0, color="0.3", linewidth=0.8)
        gains = {row: pair.gains[task] for row, pair in enumerate(pairs) if task in pair.gains}
        for row, gain in gains.items():
            margin, scale = gain.compute_margin(comparisons.verdict_count), gain.metric.scale
            color = VERDICT_COLORS.get(comparisons.get_verdict(gain).partition(",")[0], "0.45")
            error = None if margin is None else scale * margin
            axes.errorbar(scale * gain.value, row, xerr=error, fmt="o", color=color)
        in_points = is_percentage(*(gain.metric for gain in gains.values()))
        axes.set_title(task, **get_text_style())
        axes.set(xlabel="gain in points" if in_points else "gain", ylim=(len(pairs) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(pairs)), labels, fontsize=9, **get_text_style())
    return figure


def plot_learning_curves(curves: SystemCurves) -> Figure | None:
    """Plot each task's training loss and validation score, if any run stored them."""
    y_axes = {}
    for system in curves:
        for task, result in system.tasks.items():
            metric = system.main_scores[task].metric
            label = f"{task}\nvalidation {metric.label}{' (%)' if is_percentage(metric) else ''}"
            y_axes[f"{task}/train_loss"] = CurveAxis(f"{task}\ntraining loss")
            y_axes[f"{task}/validation_{result.metric}"] = CurveAxis(label, metric.scale)
    names = _list_curve_names(curves)
    y_axes = {name: y_axis for name, y_axis in y_axes.items() if name in names}
    return _plot_curve_grid(curves, y_axes) if y_axes else None


def plot_gradient_cosines(curves: SystemCurves) -> Figure | None:
    """Plot the cosine similarity of each two tasks' trunk gradients, if any run stored it."""
    y_axes = {
        name: CurveAxis(name.partition("/")[2].replace("+", " and "))
        for name in _list_curve_names(curves)
        if name.startswith(f"{COSINE}/")
    }
    if not y_axes:
        return None
    figure = _plot_curve_grid(curves, y_axes)
    for axes in figure.axes:
        axes.axhline(0, color="0.3", linewidth=0.8)
    return figure


def _list_curve_names(curves: SystemCurves) -> list[str]:
    return list(dict.fromkeys(name for runs in curves.values() for run in runs for name in run))


def _plot_curve_grid(curves: SystemCurves, y_axes: Mapping[str, CurveAxis]) -> Figure:
    """Draw a row for each curve name, a column for each feature, and a color for each model."""
    features = list(dict.fromkeys(system.feature_name for system in curves))
    models = list(dict.fromkeys(system.model_name for system in curves))
    size = 1.5 + 0.09 * max(map(len, models)) + 3.8 * len(features), 0.9 + 1.9 * len(y_axes)
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(len(y_axes), len(features), sharex=True, sharey="row", squeeze=False)
    lines = {}
    for row, (name, y_axis) in zip(panels, y_axes.items(), strict=True):
        row[0].set_ylabel(y_axis.label, **get_text_style())
        for system, runs in curves.items():
            if run_points := [run[name] for run in runs if name in run]:
                axes = row[features.index(system.feature_name)]
                style_index = models.index(system.model_name)
                lines[system.model_name] = _plot_runs(axes, run_points, y_axis.scale, style_index)
    for top, bottom, feature in zip(panels[0], panels[-1], features, strict=True):
        top.set_title(feature, **get_text_style())
        bottom.set_xlabel("epoch")
    legend = figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.update(get_text_style())
    return figure


def _plot_runs(
    axes: Axes, run_points: Sequence[Mapping[int, float]], scale: float, style_index: int
) -> Line2D:
    """Draw each run's values by epoch, and return the line of their mean over the common epochs."""
    color, style = f"C{style_index}", LINE_STYLES[style_index % len(LINE_STYLES)]
    for points in run_points:
        values = [scale * value for value in points.values()]
        axes.plot(list(points), values, color=color, linewidth=0.5, alpha=0.3)
    epochs = [epoch for epoch in run_points[0] if all(epoch in points for points in run_points)]
    means = [scale * fmean(points[epoch] for points in run_points) for epoch in epochs]
    return axes.plot(epochs, means, style, color=color, zorder=3)[0]
