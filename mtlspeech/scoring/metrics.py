"""Metrics as functions of additive statistics, so that speakers can be resampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]
"""`[..., sums, columns]`. A task type defines the sums; a column is a class or a target."""
SUPPORT = 0
"""The sum that every task type has first: how many references each column was scored on."""
# Sums that are averaged over runs are fractional, so a difference of two can miss zero.
EPSILON = 1e-6


class Metric(NamedTuple):
    compute: Callable[[Sums], NDArray[np.float64]]
    """Maps `[..., sums, columns]` to `[...]`."""
    label: str
    """The column heading in tables."""
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)
    scale: float = 100
    """The factor for display: 100 gives percent."""
    scope: Literal["epoch", "results", "report"] = "epoch"
    """Where it is first computed. Only an `epoch` metric can be `TASK.metric`."""


@dataclass(frozen=True)
class Statistics:
    """One split's sums for each speaker. `speakers` and `columns` are sorted."""

    speakers: list[str]
    columns: list[str]
    sums: Sums
    """`[speakers, sums, columns]`"""
    confusions: NDArray[np.int64] | None = None
    """`[true column, predicted column]` counts, if the task type predicts one class."""

    @property
    def support(self) -> dict[tuple[str, str], float]:
        """Reference counts by speaker and column. Runs on the same test items have equal ones."""
        counts = self.sums[:, SUPPORT]
        return {
            (self.speakers[speaker], self.columns[column]): counts[speaker, column]
            for speaker, column in np.argwhere(counts).tolist()
        }

    def reindex_columns(self, columns: Sequence[str]) -> "Statistics":
        """Return the sums over `columns`, a sorted superset of the present ones."""
        sums = np.zeros((*self.sums.shape[:2], len(columns)))
        sums[..., np.searchsorted(columns, self.columns)] = self.sums
        return replace(self, columns=list(columns), sums=sums, confusions=None)


def divide_or_zero(numerator: Sums, denominator: Sums) -> NDArray[np.float64]:
    return np.where(denominator > EPSILON, numerator / np.maximum(denominator, EPSILON), 0)


def average_ratios(numerators: Sums, denominators: Sums) -> NDArray[np.float64]:
    """Return the mean ratio over the last axis, without the columns whose denominator is zero."""
    ratios = divide_or_zero(numerators, denominators)
    return divide_or_zero(ratios.sum(axis=-1), (denominators > EPSILON).sum(axis=-1))
