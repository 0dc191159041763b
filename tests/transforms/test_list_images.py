import faceworth
from faceworth.readers.inputs import split_inputs
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.list_images import ListImages, create_listing_tasks
from tests.helpers import SyntheticDataset
from tests.transforms.helpers import apply_transform


def test_parallel_listing_gives_the_partitions_of_a_serial_one(tmp_path, small_partitions, small_blocks, monkeypatch):
    dataset = SyntheticDataset(tmp_path, subject_count=40, images_per_subject=3)
    with faceworth.open_job(dataset.photos, dataset.output_directory, **dataset.options) as job:
        (split,) = split_inputs(job)
        assert len(list(create_listing_tasks(split))) == 16
        actual = sorted(apply_transform(ListImages(job), split), key=lambda partition: partition.name)
        tables = [open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name) for partition in actual]

        monkeypatch.setattr("faceworth.storage.directories._MAX_RANGE_COUNT", 1)
        assert len(list(create_listing_tasks(split))) == 1
        assert set(actual) == set(apply_transform(ListImages(job), split))
    assert len(actual) > 8
    assert [uri for table in tables for uri in table["uri"].to_pylist()] == sorted(map(str, dataset.photos.glob("*/*")))
