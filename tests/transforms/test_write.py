from collections import Counter

import faceworth
from faceworth.transforms import ScoreProbes, WriteLabels
from tests.helpers import make_embedding_rows
from tests.transforms.helpers import apply_transform, open_embeddings_job, run_stages


def test_run_is_published_with_the_counts_of_its_labels(tmp_path, small_partitions):
    with open_embeddings_job(make_embedding_rows(), tmp_path) as job:
        calibrated_run = run_stages(job, ScoreProbes)
        assert not (tmp_path / "out/labels").exists()
        (run,) = apply_transform(WriteLabels(), calibrated_run)
    assert run == faceworth.read_run(tmp_path / "out")
    labels = faceworth.read_labels(tmp_path / "out")
    for column in ("status", "role", "band", "split"):
        assert +Counter(run.counts[column]) == Counter(labels[column].drop_null().to_pylist())
    assert run.counts["parts"] == len(list((tmp_path / "out/labels").iterdir())) > 6
    retained = sorted(path.name for path in (tmp_path / "out").glob("embeddings/runs/*/*"))
    assert retained == ["gallery", "parts.json"]
