from collections import Counter
from functools import reduce
from operator import add

import pyarrow as pa
import pytest
from numpy.random import default_rng

from faceworth.report import label_scan
from faceworth.report.label_scan import MAX_LISTED_ROWS, scan_labels
from faceworth.schemas.columns import FLAGS, create_labels_schema

ROW_COUNT = 900


class FakeRun:
    options = {"seed": 3}
    labelled_count = 700


def create_rows(seed):
    random = default_rng(seed)
    rows = []
    for index in range(ROW_COUNT):
        kind = random.choice(["probe", "selected", "given", "failed"], p=[0.7, 0.15, 0.05, 0.1])
        row = {"_row": index, "sample_id": str(index), "flags": [flag for flag in FLAGS if random.random() < 0.06]}
        row["subject_similarity"] = random.choice([None, 0.1, random.random()])
        if kind == "probe":
            row["label"] = int(random.integers(101))
        elif kind == "failed":
            row["error"] = "truncated"
        else:
            row["reference_origin"] = kind
            row["portrait_misses"] = [limit for limit in ("yaw", "roll") if random.random() < 0.4]
        rows.append(row)
    return rows


def scan_in_files(rows, **options):
    labels = pa.Table.from_pylist(rows, create_labels_schema(()).append(pa.field("_row", pa.int64())))
    return [scan_labels(labels[start : start + 100], FakeRun(), **options) for start in range(0, len(rows), 100)]


@pytest.mark.parametrize("seed", range(3))
def test_merged_scan_equals_a_loop_over_all_rows(seed):
    rows = create_rows(seed)
    scan = reduce(add, scan_in_files(rows))

    probes = [row for row in rows if "label" in row]
    excluded_flags = {"wrong_subject", "wrong_reference", "weak_reference", "duplicate_image"}
    kept_rows = [row["_row"] for row in probes if excluded_flags.isdisjoint(row["flags"])]
    assert scan.collect_probes()["_row"].to_pylist() == kept_rows
    assert scan.probe_count == len(kept_rows)
    assert scan.excluded_count == len(probes) - len(kept_rows)
    assert reduce(add, scan_in_files(rows, keep_flagged=True)).probe_count == len(probes)

    ordered_rows = sorted(rows, key=lambda row: row["subject_similarity"] or 2)
    listed_rows = set()
    for flag in FLAGS:
        flagged_rows = [row["_row"] for row in ordered_rows if flag in row["flags"]]
        listed_rows.update(flagged_rows[:MAX_LISTED_ROWS])
    assert scan.flagged_rows["_row"].to_pylist() == [row["_row"] for row in ordered_rows if row["_row"] in listed_rows]
    assert scan.failed_rows["_row"].to_pylist() == [row["_row"] for row in rows if "error" in row][:MAX_LISTED_ROWS]

    misses = [row["portrait_misses"] for row in rows if row.get("reference_origin") == "selected"]
    assert scan.portraits.reference_count == len(misses)
    assert scan.portraits.missing_count == len([limits for limits in misses if limits])
    assert scan.portraits.counts_by_limit == Counter(limit for limits in misses for limit in limits)


def test_sample_is_bounded_and_independent_of_the_order_of_merging(monkeypatch):
    monkeypatch.setattr(label_scan, "_SAMPLED_PROBE_COUNT", 100)
    scans = scan_in_files(create_rows(0))
    forward = reduce(add, scans)
    backward = reduce(add, scans[:4:-1]) + reduce(add, scans[4::-1])
    assert 50 < len(forward.collect_probes()) < 120
    assert forward.collect_probes().equals(backward.collect_probes())
    assert forward.flagged_rows.equals(backward.flagged_rows)
    assert forward.failed_rows.equals(backward.failed_rows)
