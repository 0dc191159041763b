"""The report's plots, from an evaluation and a sample of the labels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pyarrow as pa

from faceworth.evaluation.edc import DISCARD_LIMIT, MAX_PLOTTED_DISCARD, OPERATING_POINTS, Curve
from faceworth.evaluation.results import ORACLE_CURVE, PROBE_REFERENCE, RANDOM_CURVE, Evaluation
from faceworth.report.panels import Axis, Bars, Line, Mark, Panel, Plot, Points, Series, ShadedRange, create_series
from faceworth.report.ranks import compute_rank_correlation
from faceworth.schemas.columns import BANDS
from faceworth.scoring.utility import compute_band_indices, round_half_up

BAND_COLOURS = dict(zip(BANDS, ("#d55e00", "#e69f00", "#56b4e9", "#009e73"), strict=True))
MAX_DATASETS = 8  # More lines than this are illegible in one histogram.
_MAX_AGREEMENT_PANELS = 12  # Their number grows with the square of the comparators'.
_MAX_SCATTER_POINTS = 1500  # Each is an element of the SVG.
_SCORE_EDGES = np.linspace(-0.6, 1.001, 81)  # Bins of 0.02. Hardly any cosine of two faces is lower.
_LABEL_VALUES = np.arange(101)
_LABEL_TICKS = range(0, 101, 25)  # The bands' limits
_QUALITY_BIN_COUNT = 24  # A few hundred images then still give a smooth line.
_QUALITY_RANGE = (0.002, 0.998)  # Quantiles, so that a few outliers do not push all other scores into one bin
_DISCARD_TICKS = (0, DISCARD_LIMIT, 2 * DISCARD_LIMIT)
_BASELINES = {
    RANDOM_CURVE: Series("random", "#8c8c8c", dashes=(1, 1.5)),
    ORACLE_CURVE: Series("best possible", "#b3b3b3"),
}
_METRICS_BY_PLOT = {
    "fnmr": [f"FNMR at {point}" for point in OPERATING_POINTS],
    "fmr": [f"FMR at {point}" for point in OPERATING_POINTS],
    "separation": ["d′", "EER"],
}
_IMAGE_METRICS = ("FNMR at fmr=0.001", "FNMR at fmr=0.01", "EER")  # The SER-FIQ paper's figures 4, 6 and 7


def list_plots(evaluation: Evaluation, probes: pa.Table | None, titles: Mapping[str, str]) -> list[Plot]:
    """Return each plot that has data.

    Args:
        evaluation: The source of the scores, the qualities and the curves.
        probes: Labelled probes, or None for the output of `score`.
        titles: The qualities to draw, in order, and the title of each.
    """
    plots = []
    if probes is not None and len(probes) > 0:
        plots += _list_label_plots(probes, evaluation.comparators)
    plots.append(_plot_scores(evaluation))
    plots.append(_plot_distributions(evaluation, titles))
    series = dict(zip(titles, create_series(list(titles.values())), strict=True))
    for pair_kind in evaluation.pair_kinds:
        for plot_name in _METRICS_BY_PLOT:
            plots.append(_plot_edc(evaluation, pair_kind, plot_name, series | _BASELINES))
        plots.append(_plot_image_discard(evaluation, pair_kind, series))
    return [plot for plot in plots if plot.panels]


def describe_operating_point(operating_point: str) -> str:
    """Return `FMR 0.1%` for `fmr=0.001`."""
    metric, _, rate = operating_point.partition("=")
    if not rate:
        return metric.upper()
    return f"{metric.upper()} {100 * float(rate):g}%"


def _list_label_plots(probes: pa.Table, comparators: Sequence[str]) -> list[Plot]:
    score_columns = [f"utility_score_{name}" for name in comparators]
    agreement_pairs = list(combinations(score_columns, 2))[:_MAX_AGREEMENT_PANELS]
    serfiq_pairs = []
    for name in comparators:
        for column in (f"serfiq_{name}", f"serfiq_on_top_{name}"):
            if column in probes.column_names and probes[column].null_count == 0:
                serfiq_pairs.append((f"utility_{name}", column))
    return [
        Plot("labels", [_create_label_panel(probes, column) for column in ("label", *score_columns)]),
        Plot("agreement", [_create_scatter_panel(probes, *pair) for pair in agreement_pairs]),
        Plot("serfiq", [_create_scatter_panel(probes, *pair) for pair in serfiq_pairs]),
    ]


def _create_label_panel(probes: pa.Table, column: str) -> Panel:
    """Return the histogram of `column`, with a bar for each integer in its band's colour."""
    rounded_scores = round_half_up(probes[column].to_numpy()).astype(int)
    fractions = np.bincount(rounded_scores, minlength=len(_LABEL_VALUES)) / len(probes)
    band_indices = compute_band_indices(_LABEL_VALUES)
    marks = []
    for band_index, colour in enumerate(BAND_COLOURS.values()):
        band_values = _LABEL_VALUES[band_indices == band_index]
        edges = np.append(band_values - 0.5, band_values[-1] + 0.5)
        marks.append(Bars(fractions[band_values], edges, colour))
    return Panel(column, "", Axis(column, ticks=_LABEL_TICKS), _create_percent_axis("Probes"), marks)


def _create_scatter_panel(probes: pa.Table, x_column: str, y_column: str) -> Panel:
    x = probes[x_column].to_numpy()
    y = probes[y_column].to_numpy()
    step = math.ceil(len(x) / _MAX_SCATTER_POINTS)
    has_variance = np.ptp(x) > 0 and np.ptp(y) > 0
    title = f"Spearman's ρ = {compute_rank_correlation(x, y):.2f}" if has_variance else ""
    return Panel(f"{x_column}-{y_column}", title, Axis(x_column), Axis(y_column), [Points(x[::step], y[::step])])


def _plot_scores(evaluation: Evaluation) -> Plot:
    """Return each comparator's histograms of the mated and the non-mated scores."""
    pair_kind = PROBE_REFERENCE if PROBE_REFERENCE in evaluation.pair_kinds else evaluation.pair_kinds[0]
    series = [Series("mated", "#0072b2"), Series("non-mated", "#d55e00", dashes=(3, 1))]
    panels = []
    for name in evaluation.comparators:
        lines = []
        for entry, scores in zip(series, evaluation.scores[pair_kind, name], strict=True):
            if len(scores) > 0:
                lines.append(_create_histogram_line(entry, scores, _SCORE_EDGES))
        if lines:
            panels.append(Panel(name, name, Axis("Cosine similarity"), _create_percent_axis("Pairs"), lines))
    return Plot("scores", panels)


def _plot_distributions(evaluation: Evaluation, titles: Mapping[str, str]) -> Plot:
    """Return the SER-FIQ paper's figure 3: each quality's histogram, for each of the largest data sets."""
    datasets = evaluation.images["dataset"].to_numpy()
    names = sorted(name for name, _ in Counter(datasets).most_common(MAX_DATASETS))
    series = create_series(names)
    panels = []
    for quality, title in titles.items():
        values = evaluation.image_qualities.get(quality, np.zeros(0))
        is_finite = np.isfinite(values)
        if not is_finite.any():
            continue
        edges = _compute_bin_edges(values[is_finite])
        lines = []
        for name, entry in zip(names, series, strict=True):
            dataset_values = values[is_finite & (datasets == name)]
            if len(dataset_values) > 0:
                lines.append(_create_histogram_line(entry, dataset_values, edges))
        panels.append(Panel(quality, "", Axis(title), _create_percent_axis("Images"), lines))
    return Plot("distributions", panels)


def _compute_bin_edges(values: np.ndarray) -> np.ndarray:
    low, high = np.quantile(values.astype(np.float64), _QUALITY_RANGE, method="nearest")
    if low == high:
        return np.linspace(low - 0.5, high + 0.5, _QUALITY_BIN_COUNT + 1)
    return np.linspace(low, high, _QUALITY_BIN_COUNT + 1)


def _create_histogram_line(series: Series, values: np.ndarray, edges: np.ndarray) -> Line:
    """Return the fraction of `values` in each bin. The outer bins also count those beyond them."""
    clipped_values = np.clip(values, edges[0], edges[-1], dtype=np.float64)
    counts, _ = np.histogram(clipped_values, edges)
    bin_centres = (edges[:-1] + edges[1:]) / 2
    return Line(series, bin_centres, counts / len(values))


def _plot_edc(evaluation: Evaluation, pair_kind: str, name: str, series: Mapping[str, Series]) -> Plot:
    """Return the metrics of the plot `name` against the fraction of comparisons discarded."""
    x_axis = Axis("Comparisons discarded", 0, MAX_PLOTTED_DISCARD, "percent", _DISCARD_TICKS)
    panels = []
    for comparator in evaluation.comparators:
        for metric in _METRICS_BY_PLOT[name]:
            curves = evaluation.curves.get((pair_kind, comparator, metric), {})
            extended_curves = {quality: _extend_curve(curve) for quality, curve in curves.items()}
            lines = _create_step_lines(extended_curves, series)
            if lines:
                panels.append(_create_curve_panel(comparator, metric, x_axis, [ShadedRange(DISCARD_LIMIT), *lines]))
    return Plot(f"{pair_kind}-{name}", panels)


def _plot_image_discard(evaluation: Evaluation, pair_kind: str, series: Mapping[str, Series]) -> Plot:
    """Return the error rates against the fraction of images discarded."""
    x_axis = Axis("Images discarded", 0, unit="percent")
    panels = []
    for comparator in evaluation.comparators:
        for metric in _IMAGE_METRICS:
            curves = evaluation.image_curves.get((pair_kind, comparator, metric), {})
            lines = _create_step_lines(curves, series)
            if lines:
                panels.append(_create_curve_panel(comparator, metric, x_axis, lines))
    return Plot(f"{pair_kind}-images", panels, max_column_count=len(_IMAGE_METRICS))


def _extend_curve(curve: Curve) -> Curve:
    """Return `curve` with its last step drawn up to the end of the x axis."""
    discard_fractions = np.append(curve.discard_fractions, MAX_PLOTTED_DISCARD)
    values = np.append(curve.values, curve.values[-1])
    return Curve(discard_fractions, values)


def _create_step_lines(curves: Mapping[str, Curve], series: Mapping[str, Series]) -> list[Line]:
    return [
        Line(entry, curves[quality].discard_fractions, curves[quality].values, "steps-post")
        for quality, entry in series.items()
        if quality in curves
    ]


def _create_curve_panel(comparator: str, metric: str, x_axis: Axis, marks: Sequence[Mark]) -> Panel:
    rate_name, _, operating_point = metric.partition(" at ")
    title = comparator
    if operating_point:
        title += f", starting at {describe_operating_point(operating_point)}"
    if metric == "d′":
        return Panel(f"{comparator}-d_prime", title, x_axis, Axis(metric), marks)
    return Panel(f"{comparator}-{operating_point or 'eer'}", title, x_axis, _create_percent_axis(rate_name), marks)


def _create_percent_axis(label: str) -> Axis:
    return Axis(label, low=0, unit="percent")
