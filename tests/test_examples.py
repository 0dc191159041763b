import json
import subprocess
import sys

import pyarrow.parquet as pq
from scipy.stats import spearmanr

from examples import own_pipeline
from tests.helpers import ROOT, get_column, read_rows_by_id


def test_trained_models_are_ranked_on_held_out_subjects(london, tmp_path):
    script = ROOT / "examples/train_quality_models.py"
    subprocess.run([sys.executable, script, london, tmp_path, "--max-images=300"], check=True)
    areas = {
        area["quality"]: area["pauc_normalised"]
        for area in json.loads((tmp_path / "edc.json").read_text())["edc"]
        if (area["pairs"], area["comparator"], area["operating_point"]) == ("probe-probe", "arcface", "fnmr=0.05")
    }
    assert {"svr", "forest", "network", "serfiq_facenet"} <= areas.keys()
    labels = read_rows_by_id(london)
    assert areas["network"] < 1
    for model in ("svr", "forest"):
        scores = pq.read_table(tmp_path / f"{model}.parquet").to_pydict()
        held_out = [labels[name] for name in scores["sample_id"]]
        assert {row["split"] for row in held_out} == {"test"}
        assert spearmanr(scores["score"], [row["label"] for row in held_out]).statistic > 0.6, model


def test_own_pipeline_filters_labels_and_writes_rows(dataset):
    lines = [
        {"uri": str(path), "subject": path.parent.name, "consent": path.parent.name != "005"}
        for path in sorted(dataset.photos.glob("*/*.png"))
    ]
    catalogue = dataset.directory / "catalogue.jsonl"
    catalogue.write_text("\n".join(map(json.dumps, lines)))
    own_pipeline.run_pipeline(catalogue, dataset.output_directory, dataset.directory / "probes", **dataset.options)
    labels = read_rows_by_id(dataset.output_directory)
    assert set(get_column(labels, "subject").values()) == {"000", "001", "002", "003", "004"}
    actual = pq.read_table(list(dataset.directory.glob("probes-*.parquet"))).to_pylist()
    assert {row["uri"]: row["label"] for row in actual} == {
        row["uri"]: row["label"] for row in labels.values() if row["role"] == "probe"
    }
    assert len(actual) == 20
