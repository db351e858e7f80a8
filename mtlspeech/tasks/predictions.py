"""What a `Recognizer` returns. Times are in seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from mtlspeech.corpora.corpus import Seconds, Segment

DEFAULT_WINDOW: Seconds = 5
MAX_LISTED_CLASSES = 8
Row = dict[str, object]


class Prediction(Protocol):
    """One task's result for one recording, in each of the formats of `predict`."""

    def to_text(self) -> str:
        """Return a summary line, followed by a line for each timed part."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON value."""

    def to_rows(self, duration: Seconds) -> list[Row]:
        """Return CSV rows: `kind`, `start`, `end`, `label`, and the type's `csv_columns`."""

    def to_tiers(self, task: str, duration: Seconds) -> dict[str, Sequence[Segment]]:
        """Return TextGrid tiers by name. Each covers the recording, and one is named `task`."""


class Segments(tuple[Segment, ...]):
    """Labelled intervals that cover a recording."""

    __slots__ = ()

    def to_text(self) -> str:
        return "".join(f"\n{format_interval(start, end)}  {label}" for start, end, label in self)

    def to_dict(self) -> dict[str, Any]:
        return {"segments": [segment._asdict() for segment in self]}

    def to_rows(self, duration: Seconds) -> list[Row]:
        return [{"kind": "segment", **segment._asdict()} for segment in self]

    def to_tiers(self, task: str, duration: Seconds) -> dict[str, Sequence[Segment]]:
        return {task: self}


@dataclass(frozen=True)
class Window:
    start: Seconds
    end: Seconds
    label: str | None
    probabilities: dict[str, float]

    def to_row(self, kind: str) -> Row:
        columns = {f"p_{name}": value for name, value in self.probabilities.items()}
        return {"kind": kind, "start": self.start, "end": self.end, "label": self.label, **columns}


@dataclass(frozen=True)
class Label:
    """A recording's class. Without speech, `label` is None and `probabilities` is empty."""

    label: str | None
    probabilities: dict[str, float]
    windows: tuple[Window, ...] = ()
    """The class over time, for a recording of at least two windows."""

    def to_text(self) -> str:
        lines = [
            f"{format_interval(window.start, window.end)}  "
            f"{format_probabilities(window.probabilities)}"
            for window in self.windows
        ]
        return "\n".join([format_probabilities(self.probabilities), *lines])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_rows(self, duration: Seconds) -> list[Row]:
        recording = Window(0.0, duration, self.label, self.probabilities)
        return [recording.to_row("recording"), *(w.to_row("window") for w in self.windows)]

    def to_tiers(self, task: str, duration: Seconds) -> dict[str, Sequence[Segment]]:
        tiers: dict[str, Sequence[Segment]] = {}
        if self.windows:
            tiers[f"{task} over time"] = [Segment(w.start, w.end, w.label) for w in self.windows]
        return tiers | {task: [Segment(0, duration, self.label)]}


@dataclass(frozen=True)
class Recognition:
    """Every task's prediction for one recording."""

    duration: Seconds
    labels: dict[str, Any]
    """By task, the predictions for the recording as a whole, such as the `Label` of `emotion`."""
    segments: dict[str, Segments]
    """By task, the timed predictions, such as those of `phoneme`."""

    @classmethod
    def from_predictions(
        cls, duration: Seconds, predictions: Mapping[str, Prediction]
    ) -> "Recognition":
        segments = {task: p for task, p in predictions.items() if isinstance(p, Segments)}
        labels = {task: p for task, p in predictions.items() if task not in segments}
        return cls(duration, labels, segments)

    @property
    def predictions(self) -> dict[str, Prediction]:
        return {**self.labels, **self.segments}

    @property
    def tiers(self) -> dict[str, Sequence[Segment]]:
        """Every prediction as TextGrid tiers, with the finest first."""
        return {
            name: tier
            for task, prediction in {**self.segments, **self.labels}.items()
            for name, tier in prediction.to_tiers(task, self.duration).items()
        }


def format_interval(start: Seconds, end: Seconds) -> str:
    return f"{start:9.3f} {end:9.3f}"


def format_probabilities(probabilities: Mapping[str, float]) -> str:
    """Return the most probable classes with their percentages."""
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])[:MAX_LISTED_CLASSES]
    return "  ".join(f"{name} {value:.0%}" for name, value in ranked) or "(no speech)"
