"""A rerun computes only what has changed, and a failed one leaves the published run intact."""

import errno
import os
import shutil
import stat

import pytest

import faceworth
from benchmarks.synthetic import write_crops, write_network
from faceworth import FaceworthError
from faceworth.storage import partitions
from tests.helpers import get_column, read_rows_by_id, wait_until


def test_labels_are_independent_of_block_size(dataset, monkeypatch):
    first = dataset.label()
    monkeypatch.setattr(partitions, "BLOCK_ROWS", (2, 5))
    for name, row in dataset.label(out=dataset.directory / "again").items():
        assert row == {key: pytest.approx(value, abs=1e-4) for key, value in first[name].items()}


def test_only_new_and_changed_images_are_embedded(dataset, pop_embedded_counts):
    dataset.label()
    assert pop_embedded_counts() == {"tiny": 30}
    run = faceworth.read_run(dataset.output_directory)
    dataset.label()
    assert faceworth.read_run(dataset.output_directory) == run

    changed = dataset.photos / "002/1.png"
    before = (dataset.photos / "002/1.png").stat()
    other = write_crops(dataset.directory / "other", 6, 7)
    shutil.copy(other / "002/6.png", changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.copy(other / "000/5.png", dataset.photos / "000")
    (dataset.photos / "004/2.png").unlink()
    (dataset.photos / "005/3.png").touch()
    labels = dataset.label()
    assert pop_embedded_counts() == {"tiny": 2}
    assert get_column(labels, "utility_tiny") == pytest.approx(
        get_column(dataset.label(out=dataset.directory / "clean"), "utility_tiny")
    )
    assert len(list(dataset.output_directory.glob("embeddings/tiny-*/*"))) == len(
        list(dataset.directory.glob("clean/embeddings/tiny-*/*"))
    )


def test_changed_options_reuse_unaffected_embeddings(dataset, pop_embedded_counts):
    dataset.label()
    pop_embedded_counts()
    dataset.label(fusion="min", scale="minmax", references="*/1.png")
    assert pop_embedded_counts() == {}
    both = {"tiny": dataset.network, "new": write_network(dataset.directory / "new.onnx", 1)}
    assert dataset.label(comparators=both)["000/1.png"]["utility_new"] > 0
    assert pop_embedded_counts() == {"new": 30}


@pytest.mark.parametrize("change", ["weights", {"seed": 1}, {"dropout": {"tiny": 0.2}}, {"serfiq": "expected"}])
def test_stale_embeddings_are_never_reused(dataset, change):
    before = get_column(dataset.label(), "serfiq_tiny")
    if change == "weights":
        change = write_network(dataset.network, seed=5) and {}
    after = get_column(dataset.label(**change), "serfiq_tiny")
    assert after == get_column(dataset.label(out=dataset.directory / "clean", **change), "serfiq_tiny") != before


def test_calibration_from_other_weights_is_rejected(dataset):
    dataset.label()
    write_network(dataset.network, seed=5)
    with pytest.raises(FaceworthError, match="calibration.*tiny"):
        dataset.label(out=dataset.directory / "second", calibration=dataset.output_directory)


def test_failed_rerun_leaves_the_published_run_intact(dataset):
    before = dataset.label(report=True)
    with pytest.raises(FaceworthError, match="--min-separation"):
        dataset.label(min_separation=1000)
    assert read_rows_by_id(dataset.output_directory) == before
    assert faceworth.evaluate(dataset.output_directory).edc


@pytest.mark.parametrize("path_fragment", ["/embeddings/tiny-", "/labels/"])
def test_full_disk_is_an_error_and_a_rerun_resumes(dataset, small_blocks, monkeypatch, path_fragment):
    replace = os.replace
    stored = []

    def fail_when_full(source, target):
        if path_fragment in str(target) and (stored or path_fragment == "/labels/"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)
        if path_fragment in str(target):
            stored.append(target)

    with monkeypatch.context() as patch, pytest.raises(FaceworthError, match="No space left on device.*resume"):
        patch.setattr(os, "replace", fail_when_full)
        dataset.label()
    # Other threads of the failed run may still be writing.
    wait_until(lambda: not list(dataset.output_directory.rglob("*.partial")))
    inodes = {path: os.stat(path).st_ino for path in stored or dataset.output_directory.glob("embeddings/tiny-*/*")}
    assert len(dataset.label()) == 30
    assert inodes and inodes == {path: os.stat(path).st_ino for path in inodes}


def test_majority_of_unreadable_images_is_an_error_until_fixed(dataset):
    for path in dataset.photos.glob("*/[234].png"):
        path.write_bytes(b"")
    with pytest.raises(FaceworthError, match="18 of 30.*empty"):
        dataset.label()
    write_crops(dataset.photos, 6, 5)
    assert set(get_column(dataset.label(), "status").values()) == {"ok"}


def test_foreign_output_directory_is_rejected(dataset):
    with pytest.raises(FaceworthError, match="--out.*not empty"):
        dataset.label(out=dataset.photos)
    assert len(list(dataset.photos.iterdir())) == 6


def test_concurrent_run_on_one_directory_is_rejected(dataset):
    with (
        faceworth.open_job(dataset.photos, dataset.output_directory, **dataset.options),
        pytest.raises(FaceworthError, match="another run"),
    ):
        dataset.label()
    assert len(dataset.label()) == 30


def test_embeddings_are_private_and_labels_remain_without_them(dataset):
    before = dataset.label()
    for path in [dataset.output_directory / "embeddings", *(dataset.output_directory / "embeddings").rglob("*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    shutil.rmtree(dataset.output_directory / "embeddings")
    assert read_rows_by_id(dataset.output_directory) == before
    with pytest.raises(FaceworthError, match="evaluate.*embeddings"):
        faceworth.evaluate(dataset.output_directory)
    assert dataset.label() == before
