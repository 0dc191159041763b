import shutil

import pytest
import webdataset

import faceworth
from faceworth import FaceworthError
from tests.helpers import get_column


def write_shards(dataset, suffix):
    directory = dataset.directory / "shards"
    directory.mkdir()
    with webdataset.ShardWriter(f"{directory}/faces-%03d{suffix}", maxcount=7, verbose=0) as writer:
        for path in sorted(dataset.photos.glob("*/*.png"), key=lambda path: path.stem):  # Subjects span shards.
            subject = path.parent.name
            writer.write({"__key__": f"{subject}_{path.stem}", "png": path.read_bytes(), "cls": int(subject)})
    return directory


@pytest.mark.parametrize(
    ("suffix", "get_inputs"),
    [
        (".tar", lambda directory: directory),
        (".tar", lambda directory: f"{directory}/faces-{{000..004}}.tar"),
        (".tar.gz", lambda directory: sorted(directory.iterdir())),
    ],
)
def test_shards_give_the_labels_of_the_directory(dataset, suffix, get_inputs):
    directory_utilities = get_column(dataset.label(), "utility_tiny")
    expected = {sample_id.replace("/", "_"): utility for sample_id, utility in directory_utilities.items()}
    inputs = get_inputs(write_shards(dataset, suffix))
    labels = dataset.label(inputs, dataset.directory / "from shards", references="*_0.png")
    assert get_column(labels, "utility_tiny") == pytest.approx(expected, abs=1e-4)
    shutil.rmtree(dataset.photos)
    assert len(list(faceworth.FaceDataset(dataset.directory / "from shards"))) == 24


def test_exported_shards_have_the_subjects_of_their_run(dataset):
    probes = [row for row in dataset.label().values() if row["role"] == "probe"]
    faceworth.export(dataset.output_directory, "webdataset", dataset.directory / "export")
    rows = dataset.list_samples(dataset.directory / "export", dataset.directory / "again")
    assert sorted(row["subject"] for row in rows.values()) == sorted(row["subject"] for row in probes)


def test_truncated_shard_is_an_error(dataset):
    shard = write_shards(dataset, ".tar") / "faces-002.tar"
    shard.write_bytes(shard.read_bytes()[:4096])
    with pytest.raises(FaceworthError, match="faces-002.tar"):
        dataset.label(shard.parent, references=[])
