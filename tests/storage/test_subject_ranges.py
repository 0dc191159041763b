import random

import numpy as np
import pytest

from faceworth.storage.subject_ranges import SubjectRanges
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import EmbedFaces
from tests.helpers import make_embedding_rows
from tests.transforms.helpers import open_embeddings_job, run_stages


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_each_subject_is_whole_in_one_range_and_ordered_rows_are_not_copied(tmp_path, small_partitions, is_shuffled):
    rows = make_embedding_rows(subject_count=30, images_per_subject=4)
    if is_shuffled:
        random.Random(0).shuffle(rows)
    with open_embeddings_job(rows, tmp_path) as job:
        run = run_stages(job, EmbedFaces)
    ranges = SubjectRanges(run)
    partitions = run.plan.partitions
    groups = [ranges.read_rows(partition) for partition in partitions]

    assert sum(len(images.subject_keys) for images in groups) == 30
    assert max(map(len, groups)) <= 20
    actual = {
        sample_id: embedding[24:]
        for images in groups
        for sample_id, embedding in zip(images.get_values("sample_id"), images.embeddings, strict=True)
    }
    for row in rows:
        np.testing.assert_allclose(
            actual[row["sample_id"]], row["embedding_b"] / np.linalg.norm(row["embedding_b"]), atol=1e-6
        )
    copied_count = sum(
        len(open_work_directory(job).read_segment(WorkFile.FOREIGN_ROWS, partition.name, index) or ())
        for partition in partitions
        for index in range(len(partitions))
    )
    if is_shuffled:
        assert copied_count > 60
    else:
        assert copied_count <= 3 * (len(partitions) - 1)

    for partition, images in zip(partitions, groups, strict=True):
        ranges.write_results(WorkFile.MEAN_SCORES, partition.name, images.table)
    results = [ranges.read_results(WorkFile.MEAN_SCORES, partition.name) for partition in partitions]
    assert [name for table in results for name in table["sample_id"].to_pylist()] == [row["sample_id"] for row in rows]
