import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest

import faceworth
from faceworth.readers.inputs import split_inputs
from faceworth.schemas.job import Job
from faceworth.schemas.options import Options
from faceworth.storage.listing_files import plan_partitions, read_partition_samples, write_listing_files
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.list_images import ListImages, create_listing_tasks
from tests.helpers import SyntheticDataset
from tests.transforms.helpers import collect_elements, create_pipeline


def list_partitions(job, split):
    partitions, _ = create_pipeline() | beam.Create([split]) | ListImages(job)
    return sorted(collect_elements(partitions), key=lambda partition: partition.name)


def test_parallel_listing_gives_the_partitions_of_a_serial_one(tmp_path, small_partitions, small_blocks):
    dataset = SyntheticDataset(tmp_path, subject_count=40, images_per_subject=3)
    expected = dataset.plan().partitions
    with faceworth.open_job(dataset.photos, dataset.output_directory, **dataset.options) as job:
        (split,) = split_inputs(job)
        assert len(list(create_listing_tasks(split))) == 16
        actual = list_partitions(job, split)
        tables = [open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name) for partition in actual]
    assert len(actual) > 8
    assert tuple(actual) == expected
    assert [uri for table in tables for uri in table["uri"].to_pylist()] == sorted(map(str, dataset.photos.glob("*/*")))


def split_naively(keys, min_rows, max_rows):
    while len(keys) > max_rows:
        window = keys[min_rows:max_rows]
        stop = min_rows + window.index(min(window)) + 1
        yield keys[:stop]
        keys = keys[stop:]
    if keys:
        yield keys


@pytest.mark.parametrize("seed", range(12))
def test_partitions_are_independent_of_the_listing_tasks(tmp_path, small_partitions, seed):
    random = np.random.default_rng(seed)
    key_limit = 10 if seed % 2 else 2**64  # The small limit gives ties.
    keys = random.integers(key_limit, size=15 * seed, dtype=np.uint64)
    task_bounds = np.sort(random.integers(len(keys) + 1, size=random.integers(10)))
    job = Job("id", str(tmp_path), Options([], ""), ())
    files = []
    for index, task_keys in enumerate(np.split(keys, task_bounds)):
        files += write_listing_files(job, str(index), [pa.table({"key": task_keys})])
    actual = [read_partition_samples(job, task)["key"].to_pylist() for task in plan_partitions(0, files)]
    assert actual == list(split_naively(keys.tolist(), 7, 14))
