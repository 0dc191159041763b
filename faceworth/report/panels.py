"""What a plot shows, as data: its panels, their axes, and the lines and areas in them. `drawing` lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's and Paul Tol's colours, which colour-blind readers can tell apart
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933")
# The counts are coprime, so 44 series differ in their dashes or their marker, also when printed in grey.
_DASHES = ((), (4, 1.5), (6, 1.5, 1, 1.5), (2, 1))
_MARKERS = "os^DvxP<*>+"
_MARKERS_PER_LINE = 4  # Enough to identify a line, and few enough not to hide it
_GOLDEN_RATIO = 0.618  # Its multiples spread the markers of any number of series evenly.


@dataclass(frozen=True)
class Series:
    """The appearance of a line, and its entry in the legend."""

    title: str
    colour: str
    dashes: tuple[float, ...] = ()
    marker: str = ""
    marker_offset: float = 0  # A fraction of the distance between two markers

    def get_line_properties(self) -> dict[str, Any]:
        """Return the keywords of a matplotlib line."""
        line_style = (0, self.dashes) if self.dashes else "solid"
        return {
            "color": self.colour,
            "linestyle": line_style,
            "linewidth": 1,
            "marker": self.marker,
            "markersize": 3.8,
            "markeredgewidth": 0.8,
            "markerfacecolor": "white",
            "clip_on": False,  # With `zorder`, this draws an error rate of 0 over the x axis.
            "zorder": 3,
        }


def create_series(titles: Sequence[str]) -> list[Series]:
    """Return a distinct appearance for each title."""
    return [
        Series(
            title,
            colour=_COLOURS[index % len(_COLOURS)],
            dashes=_DASHES[index % len(_DASHES)],
            marker=_MARKERS[index % len(_MARKERS)],
            marker_offset=(index + 1) * _GOLDEN_RATIO % 1,
        )
        for index, title in enumerate(titles)
    ]


class Mark(Protocol):
    """An element of a panel: a line, an area or a set of points."""

    def draw(self, axes: Axes) -> None:
        """Add the element to `axes`."""


@dataclass(frozen=True)
class Line:
    """A line through points whose `x` ascends."""

    series: Series
    x: np.ndarray
    y: np.ndarray
    draw_style: Literal["default", "steps-post"] = "default"

    def draw(self, axes: Axes) -> None:
        """Add the line, with a few markers."""
        marker_fractions = (np.arange(_MARKERS_PER_LINE) + self.series.marker_offset) / _MARKERS_PER_LINE
        marker_positions = self.x[0] + marker_fractions * np.ptp(self.x)
        marker_indices = np.searchsorted(self.x, marker_positions)
        properties = self.series.get_line_properties()
        axes.plot(self.x, self.y, drawstyle=self.draw_style, markevery=marker_indices.tolist(), **properties)


@dataclass(frozen=True)
class Bars:
    """A filled histogram."""

    heights: np.ndarray
    edges: np.ndarray
    colour: str

    def draw(self, axes: Axes) -> None:
        """Add the bars."""
        axes.stairs(self.heights, self.edges, fill=True, color=self.colour)


@dataclass(frozen=True)
class Points:
    """A scatter plot."""

    x: np.ndarray
    y: np.ndarray

    def draw(self, axes: Axes) -> None:
        """Add the points."""
        axes.plot(self.x, self.y, ".", markersize=3, alpha=0.4, markeredgewidth=0, color=_COLOURS[0])


@dataclass(frozen=True)
class ShadedRange:
    """The background of the x axis from 0 to `stop`."""

    stop: float

    def draw(self, axes: Axes) -> None:
        """Add the background."""
        axes.axvspan(0, self.stop, color="#f3f3f3", zorder=0)


@dataclass(frozen=True)
class Axis:
    """An axis. A limit that is None follows from the data."""

    label: str
    low: float | None = None
    high: float | None = None
    unit: Literal["number", "percent"] = "number"  # With `percent`, the value 1 is shown as 100%.
    ticks: Sequence[float] | None = None


@dataclass(frozen=True)
class Panel:
    """One pair of axes. `name` distinguishes its file from those of the plot's other panels."""

    name: str
    title: str
    x_axis: Axis
    y_axis: Axis
    marks: Sequence[Mark]

    def list_series(self) -> list[Series]:
        """Return the entries of its legend."""
        return [mark.series for mark in self.marks if isinstance(mark, Line)]


@dataclass(frozen=True)
class Plot:
    """A grid of panels with one legend."""

    name: str
    panels: Sequence[Panel]
    max_column_count: int = 4
