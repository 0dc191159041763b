import pytest

from tests.helpers import make_embedding_rows, write_parquet
from tests.readers.helpers import read_photos


def write_shards(dataset, names):
    """Write Parquet files that contain images of every subject, as Hugging Face stores them."""
    paths = [dataset.directory / "hub" / name for name in names]
    photos = read_photos(dataset)
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = []
        for photo in photos[index :: len(paths)]:
            rows.append({"image": {"bytes": photo.data, "path": None}, "label": int(photo.subject)})
        write_parquet(rows, path)
    return paths


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "test-00000-of-00001.parquet"],
        ["train-00001-of-00003-1f2e3d4c5b6a7980.parquet", "train-00002-of-00003-0a1b2c3d4e5f6071.parquet"],
        ["train/0000.parquet", "train/0001.parquet", "validation/0000.parquet"],
        ["faces_0.parquet", "faces_1.parquet"],
        ["part-1.parquet", "part-2.parquet"],
    ],
)
def test_shards_are_one_data_set_as_their_directory_is(dataset, names):
    paths = write_shards(dataset, names)
    samples = dataset.list_samples(paths)
    assert len(samples) == 30
    assert {row["dataset"] for row in samples.values()} == {"hub"}
    assert {row["subject"] for row in samples.values()} == {"0", "1", "2", "3", "4", "5"}
    assert dataset.list_samples(dataset.directory / "hub") == samples


def test_range_of_parquet_shards_is_one_data_set(dataset):
    paths = write_shards(dataset, ["0.parquet", "1.parquet"])
    assert dataset.list_samples(dataset.directory / "hub/{0..1}.parquet") == dataset.list_samples(paths)


@pytest.mark.parametrize("stems", [["ms1mv2", "ms1mv3"], ["day_2019", "day_2020"], ["train", "test"], ["a-00", "b-00"]])
def test_other_manifests_stay_apart(dataset, stems):
    samples = dataset.list_samples(write_shards(dataset, [f"{stem}.parquet" for stem in stems]))
    assert {row["dataset"] for row in samples.values()} == set(stems)


def test_shards_of_embeddings_without_ids_get_distinct_ones(dataset):
    rows = make_embedding_rows()
    for row in rows:
        del row["sample_id"]
        del row["embedding_b"]
    paths = [write_parquet(rows[index::2], dataset.directory / f"part-{index}.parquet") for index in range(2)]
    counts = dataset.plan(paths, comparators={}, detector=None, references=[]).counts
    assert (counts.image_count, counts.subject_count) == (96, 12)


def test_label_minus_one_is_no_subject(dataset):
    rows = make_embedding_rows()
    for row in rows:
        is_last_image = row["sample_id"].endswith("/7")
        row["subject"] = -1 if is_last_image else int(row["subject"])
    manifest = write_parquet(rows, dataset.directory / "set.parquet")
    labels = dataset.label(manifest, comparators={}, detector=None, references=[])
    for row in rows:
        label_row = labels[row["sample_id"]]
        if row["subject"] == -1:
            assert label_row["subject"] is None
            assert label_row["status"] == "no_reference"
        else:
            assert label_row["subject"] == str(row["subject"])
            assert label_row["status"] == "ok"
