import pytest

from tests.helpers import make_embedding_rows, write_parquet


def write_shards(dataset, names):
    """Each shard has images of every subject, inside it as Hugging Face stores them."""
    paths = [dataset.directory / "hub" / name for name in names]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        images = sorted(dataset.photos.glob("*/*.png"))[index :: len(paths)]
        rows = [{"image": {"bytes": i.read_bytes(), "path": None}, "label": int(i.parent.name)} for i in images]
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
    assert {(row["dataset"], row["subject"]) for row in samples.values()} == {("hub", str(s)) for s in range(6)}
    assert dataset.list_samples(dataset.directory / "hub") == samples


def test_range_of_parquet_shards_is_one_data_set(dataset):
    paths = write_shards(dataset, ["0.parquet", "1.parquet"])
    assert dataset.list_samples(dataset.directory / "hub/{0..1}.parquet") == dataset.list_samples(paths)


@pytest.mark.parametrize("stems", [["ms1mv2", "ms1mv3"], ["day_2019", "day_2020"], ["train", "test"], ["a-00", "b-00"]])
def test_other_manifests_stay_apart(dataset, stems):
    samples = dataset.list_samples(write_shards(dataset, [f"{stem}.parquet" for stem in stems]))
    assert {row["dataset"] for row in samples.values()} == set(stems)


def test_shards_of_embeddings_without_ids_get_distinct_ones(dataset):
    rows = [{name: row[name] for name in ("subject", "role", "embedding_a")} for row in make_embedding_rows()]
    paths = [write_parquet(rows[index::2], dataset.directory / f"part-{index}.parquet") for index in range(2)]
    counts = dataset.plan(paths, comparators={}, detector=None, references=[]).counts
    assert (counts.image_count, counts.subject_count) == (96, 12)


def test_label_minus_one_is_no_subject(dataset):
    rows = make_embedding_rows()
    rows = [row | {"subject": -1 if index % 8 == 7 else index // 8} for index, row in enumerate(rows)]
    manifest = write_parquet(rows, dataset.directory / "set.parquet")
    labels = dataset.label(manifest, comparators={}, detector=None, references=[])
    for row in rows:
        expected = (None, "no_reference") if row["subject"] == -1 else (str(row["subject"]), "ok")
        assert (labels[row["sample_id"]]["subject"], labels[row["sample_id"]]["status"]) == expected
