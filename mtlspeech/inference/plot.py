"""A recording's spectrogram, with the predictions under it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mtlspeech.corpora.audio import SAMPLE_RATE, read_audio
from mtlspeech.corpora.corpus import SILENCE, Segment
from mtlspeech.corpora.files import normalize_unicode
from mtlspeech.reporting.figures import get_text_style, render_png
from mtlspeech.tasks.predictions import Recognition

WINDOW_SAMPLES = 128  # 8 ms, for a wide-band spectrogram that shows formants
RANGE_DB = 60
DPI = 110
CHARACTER_INCHES = 0.075


def plot_recognition(
    path: Path, recognition: Recognition, classes: Mapping[str, Sequence[str]]
) -> bytes:
    """Return a PNG. Each of an utterance task's `classes` has its own color."""
    tiers = recognition.tiers
    names = dict.fromkeys(name for task in recognition.labels for name in classes[task])
    colors = {name: colormaps["Pastel1"](index % 8) for index, name in enumerate(names)}
    for task, prediction in recognition.labels.items():
        summary = prediction.to_text().partition("\n")[0]
        label = "".join(segment.label or "" for segment in tiers[task])
        colors[summary] = colors.get(label, (1, 1, 1, 1))
        name = task if len(tiers[task]) == 1 else "prediction"  # a timed tier stays
        tiers[name] = [Segment(0, recognition.duration, summary)]
    width = float(np.clip(4 * recognition.duration, 8, 40))
    figure = Figure((width, 3.6 + 0.4 * len(tiers)), DPI, layout="constrained")
    top_axes, *tier_axes = figure.subplots(
        1 + len(tiers), sharex=True, height_ratios=[8] + [1] * len(tiers), squeeze=False
    )[:, 0]
    _draw_spectrogram(top_axes, path, recognition.duration, column_count=round(width * DPI))
    top_axes.set_title(normalize_unicode(path.name), **get_text_style())
    for axes, (name, segments) in zip(tier_axes, tiers.items(), strict=True):
        _draw_tier(axes, name, segments, {} if name in recognition.segments else colors, width)
    tier_axes[-1].set(xlabel="seconds", xlim=(0, recognition.duration))
    return render_png(figure)


def _draw_spectrogram(axes: Axes, path: Path, duration: float, column_count: int) -> None:
    samples = np.pad(read_audio(path), WINDOW_SAMPLES // 2 + 1)
    starts = np.linspace(0, len(samples) - WINDOW_SAMPLES - 1, column_count).astype(int)
    frames = np.diff(samples[starts[:, None] + np.arange(WINDOW_SAMPLES + 1)])  # pre-emphasis
    spectra = np.fft.rfft(frames * np.hanning(WINDOW_SAMPLES), 4 * WINDOW_SAMPLES)
    decibels = 20 * np.log10(np.abs(spectra.T) + 1e-9)
    max_db = max(decibels.max(), -40)
    extent = (0, duration, 0, SAMPLE_RATE / 2000)
    limits = (max_db - RANGE_DB, max_db)
    axes.imshow(decibels, "Greys", clim=limits, origin="lower", aspect="auto", extent=extent)
    axes.set_ylabel("kHz")


def _draw_tier(
    axes: Axes, name: str, segments: Sequence[Segment], colors: Mapping[str, Any], width: float
) -> None:
    """Draw the segments, each with its label if that fits, rotated if necessary."""
    face_colors = [
        colors.get(label, "0.85") if label and label != SILENCE else "none"
        for _, _, label in segments
    ]
    spans = [(start, end - start) for start, end, _ in segments]
    line_width = 0.5 if len(segments) < 20 * width else 0
    axes.broken_barh(spans, (0, 1), facecolors=face_colors, edgecolors="0.3", linewidths=line_width)
    style: dict[str, Any] = get_text_style() | {"ha": "center", "va": "center", "fontsize": 9}
    for start, end, label in segments:
        capacity = (end - start) / segments[-1].end * width / CHARACTER_INCHES
        if label and capacity >= 1.2 and (capacity >= len(label) or len(label) <= 4):
            rotation = 90 if capacity < len(label) else 0
            axes.text((start + end) / 2, 0.5, label, rotation=rotation, **style)
    axes.set(ylim=(0, 1), yticks=[])
    axes.set_ylabel(name, rotation=0, ha="right", va="center", **get_text_style())
