import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import faceworth
from faceworth.commands.job import create_job
from faceworth.commands.keywords import parse_options
from faceworth.commands.unchanged_run import find_unchanged_run


@pytest.fixture(autouse=True)
def _scan_small_runs(monkeypatch):
    monkeypatch.setattr("faceworth.commands.unchanged_run._MIN_IMAGE_COUNT", 0)


@pytest.fixture
def labelled_dataset(dataset):
    (dataset.photos / "001/notes.txt").touch()
    (dataset.directory / "list.txt").write_text("".join(f"{subject:03d}/0.png\n" for subject in range(6)))
    dataset.options |= {
        "references": [],
        "reference_list": dataset.directory / "list.txt",
        "report": False,
        "augment": 1,
    }
    dataset.label()
    return dataset


def is_unchanged(dataset, **options):
    job = create_job(parse_options(dataset.photos, dataset.output_directory, dataset.options | options))
    return find_unchanged_run(job) is not None


def test_rerun_with_nothing_to_do_builds_no_graph(labelled_dataset, monkeypatch):
    expected = faceworth.read_run(labelled_dataset.output_directory)
    monkeypatch.setattr("faceworth.commands.label.LabelFaces", None)
    assert (
        faceworth.label(labelled_dataset.photos, labelled_dataset.output_directory, **labelled_dataset.options)
        == expected
    )


def test_every_change_to_the_inputs_or_the_output_is_found(labelled_dataset, monkeypatch):
    monkeypatch.setattr("faceworth.readers.directory_digests.ProcessPoolExecutor", ThreadPoolExecutor)
    dataset = labelled_dataset
    assert not is_unchanged(dataset, fusion="min")
    for name in ("000/9.png", "002/notes.txt"):
        (dataset.photos / name).touch()
        assert not is_unchanged(dataset)
        (dataset.photos / name).unlink()
    for name in ("../moved", "009"):
        (dataset.photos / "005").rename(dataset.photos / name)
        assert not is_unchanged(dataset)
        (dataset.photos / name).rename(dataset.photos / "005")
    for pattern in ("list.txt", "out/labels/*", "out/embeddings/runs/*/parts.json"):
        path = max(dataset.directory.glob(pattern))
        data = path.read_bytes()
        path.write_bytes(data.replace(b"0", b"1", 1))
        assert not is_unchanged(dataset)
        path.write_bytes(data)
    shard = min(dataset.output_directory.glob("embeddings/tiny-*/*"))
    shard.rename(dataset.directory / "shard")
    assert not is_unchanged(dataset)
    (dataset.directory / "shard").rename(shard)
    assert is_unchanged(dataset)

    image = dataset.photos / "003/1.png"
    status = image.stat()
    image.write_bytes(image.read_bytes()[::-1])
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not is_unchanged(dataset)
