import shutil

import faceworth
from faceworth.storage.progress import Stage
from tests.transforms.helpers import create_pipeline


def run_and_query_metrics(dataset, **options):
    with faceworth.open_job(
        dataset.photos, dataset.output_directory, report=False, **dataset.options, **options
    ) as job:
        pipeline = create_pipeline()
        _ = pipeline | faceworth.LabelFaces(job)
        metrics = pipeline.run().metrics().query()
    counters = {}
    for counter in metrics["counters"]:
        if counter.key.metric.namespace == "faceworth" and counter.committed:
            counters[counter.key.metric.name] = counters.get(counter.key.metric.name, 0) + counter.committed
    return counters, {item.key.metric.name for item in metrics["distributions"] if item.committed.count}


def test_metrics_count_statuses_cache_hits_and_latencies(dataset, small_blocks):
    (dataset.photos / "000/1.png").write_bytes(b"")
    (dataset.photos / "001/0.png").unlink()
    shutil.copy(dataset.photos / "002/0.png", dataset.photos / "002/copy.png")
    statuses = {"images_ok": 24, "images_unreadable": 1, "images_no_reference": 4, "images_copy_of_reference": 1}
    counters, distributions = run_and_query_metrics(dataset)
    assert counters == statuses | {"images_embedded": 30}
    assert distributions == {
        f"{stage}_latency_ms" for stage in Stage if stage not in (Stage.GROUP_PHOTOS, Stage.VARIANTS)
    }

    assert run_and_query_metrics(dataset)[0] == statuses | {"cache_hits": 30}
    (dataset.photos / "003/3.png").write_bytes((dataset.photos / "003/3.png").read_bytes() + b"\0")
    assert run_and_query_metrics(dataset)[0] == statuses | {"images_embedded": 1, "cache_hits": 29}
