"""How much of the labels' variance lies between data sets, between subjects and within subjects."""

import numpy as np
import pyarrow as pa


def decompose_label_variance(probes: pa.Table) -> dict[str, float]:
    """Return the three fractions, or nothing if no subject has two probes. `probes` has dataset, subject and label.

    The variance within subjects is estimated without bias, so that subjects with few probes do not inflate the rest.
    """

    def sum_squares_within(keys: list[str]) -> tuple[float, int]:
        groups = probes.group_by(keys).aggregate([("label", "variance"), ("label", "count")])
        return float(groups["label_variance"].to_numpy() @ groups["label_count"].to_numpy()), len(probes) - len(groups)

    (within_datasets, _), (within_subjects, degrees_of_freedom) = map(
        sum_squares_within, (["dataset"], ["dataset", "subject"])
    )
    if not degrees_of_freedom or not (total := np.var(probes["label"].to_numpy()) * len(probes)):
        return {}
    between_datasets = max(1 - within_datasets / total, 0)
    within = min(within_subjects / degrees_of_freedom * (len(probes) - 1) / total, 1 - between_datasets)
    return {
        "between data sets": between_datasets,
        "between subjects": 1 - between_datasets - within,
        "within subjects": within,
    }
