import random
from collections import Counter, defaultdict

import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.commands.keywords import parse_options
from faceworth.commands.label import plan_job
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import PlanRun
from tests.helpers import make_embedding_rows, write_parquet
from tests.transforms.helpers import run_stages


def test_subjects_are_counted_across_shuffled_partitions(tmp_path, small_partitions, monkeypatch):
    monkeypatch.setattr("faceworth.planning.sample_summaries._MAX_UNMERGED_TABLES", 2)
    rows = random.Random(0).sample(make_embedding_rows(subject_count=20), 120)
    with faceworth.open_job(write_parquet(rows, tmp_path / "set.parquet"), tmp_path / "out") as job:
        plan = run_stages(job, PlanRun)
        subjects = open_work_directory(job).read_table(WorkFile.SUBJECTS).to_pylist()
    row_partition_indices = []
    for index, partition in enumerate(plan.partitions):
        row_partition_indices.extend([index] * partition.row_count)
    partition_indices_by_subject = defaultdict(list)
    for row, index in zip(rows, row_partition_indices, strict=True):
        partition_indices_by_subject[row["subject"]].append(index)

    assert [row["subject_key"] for row in subjects] == sorted(row["subject_key"] for row in subjects)
    assert {row["subject"]: row["image_count"] for row in subjects} == Counter(row["subject"] for row in rows)
    for subject in subjects:
        indices = partition_indices_by_subject[subject["subject"]]
        assert subject["first_partition"] == min(indices)
        assert subject["last_partition"] == max(indices)


@pytest.mark.parametrize("index", [0, 17, 40])
def test_duplicate_id_in_another_partition_is_named(tmp_path, small_partitions, index):
    rows = make_embedding_rows()
    manifest = write_parquet([*rows, rows[index]], tmp_path / "set.parquet")
    with pytest.raises(FaceworthError, match=f"duplicate sample_id: {rows[index]['sample_id']} "):
        plan_job(parse_options(manifest, tmp_path / "out", {}), ())
