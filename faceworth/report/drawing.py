"""Laying out plots with matplotlib, as a grid or one panel at a time, and encoding them.

Margins are computed from the text, because a layout engine would draw everything twice.
"""

import io
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis as MatplotlibAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, MaxNLocator, ScalarFormatter
from matplotlib.transforms import offset_copy

from faceworth.report.panels import Axis, Panel, Plot, Series

COLUMN_WIDTH = 3.25  # Inches, like all lengths here. A column of CVPR's template; IEEE's and ACM's are a little wider.
LINE_HEIGHT = 0.14  # Of the 8-point text
_POINTS_PER_INCH = 72
_GRID_CELL_SIZE = (2.85, 2.2)  # Four fill the report's width.
_COLUMN_CELL_SIZE = (COLUMN_WIDTH, 2.3)  # A single panel has about the proportions of those in a grid.
_X_LABEL_OFFSET = 0.24  # For one line of tick labels
_Y_LABEL_OFFSET = 0.5  # For tick labels up to `0.005%`
_LEFT_MARGIN = _Y_LABEL_OFFSET + LINE_HEIGHT + 0.01
_RIGHT_MARGIN = 0.17  # For half of the last tick label
_TOP_MARGIN = 0.1  # Without the title
_BOTTOM_MARGIN = 0.3  # Without the x label
_LEGEND_HANDLE_WIDTH = 0.52  # With the spaces on both sides
_LEGEND_MARGIN = 0.06  # Above the legend
_MAX_TICK_INTERVALS = 5  # The labels of more would overlap.
_TICK_STEPS = (1, 2, 5, 10)
_FORBIDDEN_CATEGORIES = ("Cc", "Cs", "Cn")  # Control characters, surrogates and unassigned code points
_WRAP_RESERVE = 0.9  # Lines are wrapped by their character count, and characters differ in width.

_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
    "legend.fontsize": "medium",
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1,
    "legend.labelspacing": 0.2,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0.4,
    "text.parse_math": False,  # Names come from users and must not be parsed as TeX.
    "text.usetex": False,
    "savefig.dpi": 300,
    "savefig.bbox": "standard",
    "svg.fonttype": "none",
    "svg.hashsalt": "faceworth",
    "pdf.fonttype": 42,  # Embedded TrueType. Publishers reject the default, Type 3.
}
# The creator lets a rerun recognise its own files. Without a date, equal plots are equal files.
_METADATA: dict[str, dict[str, str | None]] = {
    "svg": {"Creator": "faceworth", "Date": None},
    "pdf": {"Creator": "faceworth", "CreationDate": None},
    "png": {"Creator": "faceworth"},
}
IMAGE_FORMATS = tuple(_METADATA)


@contextmanager
def use_style(image_format: str) -> Iterator[None]:
    """Apply the style under which figures of `image_format` must be created and encoded."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        if image_format == "svg":  # The viewer's fonts draw its text.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def encode_figure(figure: Figure, image_format: str) -> bytes:
    """Return the contents of a file in one of IMAGE_FORMATS."""
    file = io.BytesIO()
    figure.savefig(file, format=image_format, metadata=_METADATA[image_format])
    return file.getvalue()


def wrap_text(text: str, max_width: float) -> str:
    """Return a user's `text` in lines of at most `max_width`, and without the characters that XML forbids."""
    text = "".join(_replace_forbidden_character(character) for character in text)
    width = measure_width(text)
    if width <= max_width:
        return text
    characters_per_line = int(len(text) * _WRAP_RESERVE * max_width / width)
    return textwrap.fill(text, max(characters_per_line, 1))


def _replace_forbidden_character(character: str) -> str:
    return " " if unicodedata.category(character) in _FORBIDDEN_CATEGORIES else character


@lru_cache(1024)
def measure_width(text: str) -> float:
    """Return the width of the longest line of `text`, under `use_style`."""
    font = FontProperties()
    line_widths = []
    for line in text.split("\n"):
        line_width, _, _ = text_to_path.get_text_width_height_descent(line, font, ismath=False)
        line_widths.append(line_width)
    return max(line_widths) / _POINTS_PER_INCH


def measure_height(texts: Sequence[str]) -> float:
    """Return the height of the tallest of `texts`."""
    return LINE_HEIGHT * max(len(text.splitlines()) for text in texts)


@dataclass(frozen=True)
class _Legend:
    """The legend above a figure's panels."""

    series: list[Series]
    titles: list[str]
    column_count: int

    @classmethod
    def fit_to_width(cls, panels: Sequence[Panel], width: float) -> "_Legend":
        """Return the legend of `panels`, in as many columns as fit into `width`."""
        all_series = chain.from_iterable(panel.list_series() for panel in panels)
        series = list(dict.fromkeys(all_series))
        titles = [wrap_text(entry.title, width - _LEGEND_HANDLE_WIDTH) for entry in series]
        title_width = max((measure_width(title) for title in titles), default=0)
        column_count = int(width / (title_width + _LEGEND_HANDLE_WIDTH))
        return cls(series, titles, max(column_count, 1))

    def compute_height(self) -> float:
        """Return the legend's height with its margin, or 0 if it has no entry."""
        if not self.series:
            return 0
        row_count = math.ceil(len(self.series) / self.column_count)
        extra_line_count = sum(title.count("\n") for title in self.titles)
        return _LEGEND_MARGIN + (row_count + extra_line_count) * LINE_HEIGHT

    def draw(self, figure: Figure) -> None:
        """Add the legend to `figure`, unless it has no entry."""
        if self.series:
            handles = [Line2D([], [], **entry.get_line_properties()) for entry in self.series]
            figure.legend(handles, self.titles, loc="upper center", ncols=self.column_count)


class PlotRenderer:
    """Renders plots as files in one of IMAGE_FORMATS. It is not thread-safe.

    It reuses one figure and its axes, because creating axes and their ticks takes half as long as drawing them.
    """

    def __init__(self, image_format: str) -> None:
        self._image_format = image_format
        with use_style(image_format):
            self._figure = Figure()

    def render_grid(self, plot: Plot) -> bytes:
        """Return a file with all panels of `plot`."""
        column_count = min(len(plot.panels), plot.max_column_count)
        return self._render(plot.panels, column_count, _GRID_CELL_SIZE)

    def render_panel(self, panel: Panel) -> bytes:
        """Return a file with `panel` and its legend, at the width of a paper's column."""
        return self._render([panel], 1, _COLUMN_CELL_SIZE)

    def _render(self, panels: Sequence[Panel], column_count: int, cell_size: tuple[float, float]) -> bytes:
        with use_style(self._image_format):
            self._reset_figure(len(panels))
            _lay_out_figure(self._figure, panels, column_count, cell_size)
            for panel, axes in zip(panels, self._figure.axes, strict=False):
                _draw_panel(panel, axes)
            return encode_figure(self._figure, self._image_format)

    def _reset_figure(self, panel_count: int) -> None:
        """Leave `panel_count` empty axes visible."""
        self._figure.legends.clear()
        while len(self._figure.axes) < panel_count:
            _add_axes(self._figure)
        for index, axes in enumerate(self._figure.axes):
            for artist in [*axes.lines, *axes.patches]:
                artist.remove()
            axes.relim()
            axes.autoscale()
            axes.set_visible(index < panel_count)


def _add_axes(figure: Figure) -> None:
    axes = figure.add_axes((0, 0, 1, 1))
    # With fixed positions, matplotlib does not measure every tick label again.
    axes.xaxis.set_label_coords(0.5, 0, offset_copy(axes.transAxes, figure, y=-_X_LABEL_OFFSET))
    axes.yaxis.set_label_coords(0, 0.5, offset_copy(axes.transAxes, figure, x=-_Y_LABEL_OFFSET))


def _lay_out_figure(figure: Figure, panels: Sequence[Panel], column_count: int, cell_size: tuple[float, float]) -> None:
    """Set the figure's size and its legend, and the position and the texts of each panel's axes."""
    cell_width, cell_height = cell_size
    axes_width = cell_width - _LEFT_MARGIN - _RIGHT_MARGIN
    axes_height = cell_height - _TOP_MARGIN - _BOTTOM_MARGIN - 2 * LINE_HEIGHT
    text_width = axes_width + 2 * _RIGHT_MARGIN
    titles = [wrap_text(panel.title, text_width) for panel in panels]
    x_labels = [wrap_text(panel.x_axis.label, text_width) for panel in panels]
    top_margin = _TOP_MARGIN + measure_height(titles)
    row_height = top_margin + axes_height + _BOTTOM_MARGIN + measure_height(x_labels)
    row_count = math.ceil(len(panels) / column_count)

    width = column_count * cell_width
    legend = _Legend.fit_to_width(panels, width)
    height = row_count * row_height + legend.compute_height()
    figure.set_size_inches(width, height)
    legend.draw(figure)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left = column * cell_width + _LEFT_MARGIN
        bottom = (row_count - row) * row_height - top_margin - axes_height
        axes = figure.axes[index]
        axes.set_position((left / width, bottom / height, axes_width / width, axes_height / height))
        axes.set(title=titles[index], xlabel=x_labels[index], ylabel=wrap_text(panel.y_axis.label, cell_height))


def _draw_panel(panel: Panel, axes: Axes) -> None:
    for mark in reversed(panel.marks):  # The first curve of the legend lies on top.
        mark.draw(axes)
    axes.set_xlim(panel.x_axis.low, panel.x_axis.high)
    axes.set_ylim(panel.y_axis.low, panel.y_axis.high)
    _set_ticks(panel.x_axis, axes.xaxis)
    _set_ticks(panel.y_axis, axes.yaxis)


def _set_ticks(axis: Axis, target: MatplotlibAxis) -> None:
    if axis.ticks is None:
        target.set_major_locator(MaxNLocator(_MAX_TICK_INTERVALS, steps=_TICK_STEPS))
    else:
        target.set_major_locator(FixedLocator(axis.ticks))
    if axis.unit == "percent":
        target.set_major_formatter(_format_percent)
    else:
        target.set_major_formatter(ScalarFormatter())


def _format_percent(value: float, _tick_index: float) -> str:
    return f"{100 * value:g}%"
