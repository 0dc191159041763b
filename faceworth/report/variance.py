"""How much of the labels' variance lies between data sets, between subjects and within subjects."""

import numpy as np
import pyarrow as pa


def decompose_label_variance(probes: pa.Table) -> dict[str, float]:
    """Return the three fractions, or nothing if no subject has two probes. `probes` has dataset, subject and label.

    The variance within subjects is estimated without bias, so that subjects with few probes do not inflate the rest.
    """
    subjects = _summarize_groups(probes, ["dataset", "subject"])
    degrees_of_freedom = len(probes) - len(subjects)
    if degrees_of_freedom == 0:
        return {}
    total_squares = np.var(probes["label"].to_numpy()) * len(probes)
    if total_squares == 0:
        return {}

    datasets = _summarize_groups(probes, ["dataset"])
    between_datasets = max(1 - _sum_squares(datasets) / total_squares, 0)
    within_subject_variance = _sum_squares(subjects) / degrees_of_freedom
    within_subjects = within_subject_variance * (len(probes) - 1) / total_squares
    within_subjects = min(within_subjects, 1 - between_datasets)
    return {
        "between data sets": between_datasets,
        "between subjects": 1 - between_datasets - within_subjects,
        "within subjects": within_subjects,
    }


def _summarize_groups(probes: pa.Table, keys: list[str]) -> pa.Table:
    # Threads would merge the sums in a varying order.
    return probes.group_by(keys, use_threads=False).aggregate([("label", "variance"), ("label", "count")])


def _sum_squares(groups: pa.Table) -> float:
    """Return the sum of the labels' squared differences from their group's mean."""
    return float(groups["label_variance"].to_numpy() @ groups["label_count"].to_numpy())
