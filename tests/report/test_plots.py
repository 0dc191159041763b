import numpy as np
import pyarrow as pa
import pytest

from faceworth.evaluation.results import Evaluation
from faceworth.report.plots import list_plots


def plot_distributions(datasets, qualities):
    evaluation = Evaluation(list(qualities), ["a"], images=pa.table({"dataset": datasets}), image_qualities=qualities)
    evaluation.scores["protocol", "a"] = (np.zeros(0), np.zeros(0))
    plots = list_plots(evaluation, None, {name: name.upper() for name in qualities})
    return next(plot for plot in plots if plot.name == "distributions").panels


def test_distribution_has_a_line_for_each_data_set_with_the_fraction_in_each_bin():
    random = np.random.default_rng(0)
    values = {"studio": random.normal(8, 1, 50), "web": random.normal(4, 2, 150)}
    datasets = ["studio"] * 50 + ["web"] * 150
    (panel,) = plot_distributions(datasets, {"norm": np.concatenate(list(values.values()))})
    assert panel.x_axis.label == "NORM"
    assert [line.series.title for line in panel.marks] == ["studio", "web"]
    for line in panel.marks:
        nearest_bins = np.array([np.abs(line.x - value).argmin() for value in values[line.series.title]])
        assert line.y == pytest.approx([np.mean(nearest_bins == index) for index in range(len(line.x))])


def test_distribution_accepts_constant_missing_and_infinite_scores():
    qualities = {"constant": np.full(4, 7.0), "missing": np.full(4, np.nan), "some": np.array([1, np.inf, 2, np.nan])}
    panels = plot_distributions(["a", "a", "a", "b"], qualities)
    assert {panel.name: [line.y.sum() for line in panel.marks] for panel in panels} == {"constant": [1, 1], "some": [1]}
