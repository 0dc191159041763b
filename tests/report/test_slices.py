import numpy as np
import pyarrow as pa

from faceworth.report.slices import compute_slices


def summarize_slices(values):
    probes = pa.table({"label": np.arange(len(values)), "column": values})
    return [(entry.value, entry.probe_count, entry.mean_label) for entry in compute_slices(probes, "column")]


def test_many_numbers_are_grouped_by_quartile():
    assert summarize_slices([*range(41), None]) == [
        ("0 to 10", 10, 4.5),
        ("10 to 20", 10, 14.5),
        ("20 to 30", 10, 24.5),
        ("30 to 40", 11, 35),
        ("(empty)", 1, 41),
    ]


def test_list_of_strings_is_one_value():
    assert summarize_slices([[], ["a", "b"], None, ["a", "b"]]) == [("(empty)", 2, 1), ("a, b", 2, 2)]


def test_rare_strings_are_grouped_and_ids_have_no_slices():
    names = [f"name {index:02d}" for index in range(22)]
    assert summarize_slices(names[:20] * 3 + names[20:])[-1] == ("(others)", 2, 60.5)
    assert summarize_slices(names) == []
    assert summarize_slices([[0.5], [1.5]]) == []
