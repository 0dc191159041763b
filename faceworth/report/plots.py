"""The report's figures."""

import io
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from faceworth.evaluation.edc import DISCARD_LIMIT, MAX_PLOTTED_DISCARD, OPERATING_POINTS, Curve
from faceworth.evaluation.qualities import Evaluation
from faceworth.schemas.columns import BANDS

BAND_COLOURS = dict(zip(BANDS, ("#d55e00", "#e69f00", "#56b4e9", "#009e73"), strict=True))
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#56b4e9",
    "#e69f00",
    "#000000",
    "#009e73",
    "#cc79a7",
    "#882255",
    "#999933",
    "#332288",
)
_STYLE = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # Names come from users and must not be parsed as TeX.
    "svg.fonttype": "none",
    "svg.hashsalt": "faceworth",
    "pdf.fonttype": 42,
}
_PANEL_INCHES = (2.75, 2.2)
_MAX_GRID_COLUMNS = 4


def render_figures(evaluation: Evaluation, labels: pa.Table, image_format: str) -> dict[str, bytes]:
    """Return each figure that has data, by name, as `svg` or `pdf`. `labels` are labelled probes."""
    files = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for name, figure in _create_figures(evaluation, labels):
            figure.savefig(file := io.BytesIO(), format=image_format, metadata={"Creator": "faceworth"})
            files[name] = file.getvalue()
    return files


def _create_figures(evaluation: Evaluation, labels: pa.Table) -> Iterator[tuple[str, Figure]]:
    yield "labels", _plot_label_histograms(evaluation, labels)
    yield "scores", _plot_score_histograms(evaluation)
    utility_columns = [f"utility_score_{name}" for name in evaluation.comparators]
    serfiq_pairs = [
        (f"utility_{name}", f"{prefix}_{name}")
        for name in evaluation.comparators
        for prefix in ("serfiq", "serfiq_on_top")
    ]
    scatters = {
        "agreement": list(combinations(utility_columns, 2))[:12],
        "serfiq": [pair for pair in serfiq_pairs if pair[1] in evaluation.qualities],
    }
    yield from ((name, _plot_scatter(labels, pairs)) for name, pairs in scatters.items() if pairs)
    for pair_kind in evaluation.pair_kinds:
        for name, metrics in (
            ("fnmr", [f"FNMR at {point}" for point in OPERATING_POINTS]),
            ("fmr", [f"FMR at {point}" for point in OPERATING_POINTS]),
            ("separation", ["d′", "EER"]),
        ):
            keys = [(pair_kind, comparator, metric) for comparator in evaluation.comparators for metric in metrics]
            if panels := {key[1:]: evaluation.curves[key] for key in keys if key in evaluation.curves}:
                yield f"{pair_kind}-{name}", _plot_curves(panels, evaluation.qualities)


def _create_grid(panel_count: int, legend_inches: float = 0) -> tuple[Figure, list[Axes]]:
    """Margins are fixed, because a layout engine would draw everything twice."""
    columns, rows = min(panel_count, _MAX_GRID_COLUMNS), -(-panel_count // _MAX_GRID_COLUMNS)
    width, height = columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + legend_inches
    figure = Figure((width, height))
    margins = {
        "left": 0.62 / width,
        "right": 1 - 0.2 / width,
        "top": 1 - (0.28 + legend_inches) / height,
        "bottom": 0.45 / height,
    }
    grid = figure.add_gridspec(rows, columns, wspace=0.34, hspace=0.52, **margins)  # type: ignore[arg-type]
    axes = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    for panel in axes:
        panel.locator_params(nbins=4)
    return figure, axes


def _plot_label_histograms(evaluation: Evaluation, labels: pa.Table) -> Figure:
    columns = ["label", *(f"utility_score_{name}" for name in evaluation.comparators)]
    figure, axes = _create_grid(len(columns))
    for panel, column in zip(axes, columns, strict=True):
        counts = np.bincount((labels[column].to_numpy() + 0.5).astype(int), minlength=101) / len(labels)
        for colour, low, high in zip(BAND_COLOURS.values(), (0, 26, 51, 76), (26, 51, 76, 101), strict=True):
            panel.stairs(counts[low:high], np.arange(low, high + 1) - 0.5, fill=True, color=colour)
        panel.set(xlabel=column, ylabel="fraction of probes", xticks=range(0, 101, 25))
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return figure


def _plot_score_histograms(evaluation: Evaluation) -> Figure:
    figure, axes = _create_grid(len(evaluation.comparators))
    for panel, name in zip(axes, evaluation.comparators, strict=True):
        distributions = evaluation.scores["probe-reference", name]
        for scores, kind, colour in zip(distributions, ("mated", "non-mated"), _COLOURS, strict=False):
            if len(scores):
                histogram = np.histogram(scores, np.linspace(-0.6, 1.001, 81))
                panel.stairs(histogram[0] / len(scores), histogram[1], fill=True, alpha=0.6, color=colour, label=kind)
        panel.set(title=name, xlabel="cosine similarity", ylabel="fraction of pairs")
        if panel.patches:
            panel.set_ylim(top=1.25 * panel.get_ylim()[1])
            panel.legend(loc="upper center", handlelength=1, ncols=2, borderaxespad=0)
    return figure


def _plot_scatter(labels: pa.Table, pairs: list[tuple[str, str]]) -> Figure:
    figure, axes = _create_grid(len(pairs))
    for panel, (x_column, y_column) in zip(axes, pairs, strict=True):
        x, y = labels[x_column].to_numpy(), labels[y_column].to_numpy()
        step = -(-len(x) // 1500)
        panel.plot(x[::step], y[::step], ".", markersize=3, alpha=0.4, markeredgewidth=0, color=_COLOURS[0])
        has_variance = np.ptp(x) > 0 and np.ptp(y) > 0
        panel.set(
            xlabel=x_column,
            ylabel=y_column,
            title=f"Spearman's ρ = {_compute_spearman(x, y):.2f}" if has_variance else "",
        )
    return figure


def _compute_spearman(x: np.ndarray, y: np.ndarray) -> float:
    """Importing scipy.stats for this would take as long as drawing every figure."""
    ranks = []
    for values in (x, y):
        _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((counts.cumsum() - counts / 2)[groups])  # Tied values share their mean rank.
    return np.corrcoef(ranks)[0, 1]


def _plot_curves(panels: dict[tuple[str, str], dict[str, Curve]], qualities: list[str]) -> Figure:
    styles: dict[str, dict[str, Any]] = {
        name: {
            "color": _COLOURS[index % len(_COLOURS)],
            "linestyle": "-" if name.startswith("utility") else ("--", "-.")[index >= len(_COLOURS)],
        }
        for index, name in enumerate(qualities)
    }
    styles |= {"_random": {"color": "#999999", "linestyle": ":"}, "_best": {"color": "#999999", "linestyle": "-."}}
    plotted_names = [name for name in styles if any(name in curves for curves in panels.values())]
    legend_columns = max(int(min(len(panels), _MAX_GRID_COLUMNS) * 1.3), 1)
    figure, axes = _create_grid(len(panels), legend_inches=0.1 + 0.2 * -(-len(plotted_names) // legend_columns))
    for panel, ((comparator, metric), curves) in zip(axes, panels.items(), strict=True):
        for name, curve in curves.items():
            points = np.append(curve.discard_fractions, MAX_PLOTTED_DISCARD), np.append(curve.values, curve.values[-1])
            panel.plot(*points, drawstyle="steps-post", linewidth=1.1, **styles[name])
        panel.axvspan(0, DISCARD_LIMIT, color="#f3f3f3", zorder=0)
        panel.set(title=f"{comparator}: {metric}", xlabel="comparisons discarded", xlim=(0, MAX_PLOTTED_DISCARD))
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if metric != "d′":
            panel.set_ylim(bottom=0)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    names = [{"_random": "random", "_best": "best possible"}.get(name, name) for name in plotted_names]
    lines = [Line2D([], [], **styles[name]) for name in plotted_names]
    figure.legend(lines, names, loc="upper center", ncols=legend_columns)
    return figure
