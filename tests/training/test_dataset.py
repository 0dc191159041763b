import shutil

import cv2
import numpy as np
import pytest
import torch
import webdataset
from insightface.utils.face_align import norm_crop
from PIL import Image

import faceworth
from faceworth import FaceDataset, FaceworthError
from faceworth.cli import main
from tests.helpers import read_rows_by_id


def test_crop_equals_insightface(lfw):
    faces = FaceDataset(lfw, "test")
    crop, label = faces[-1]
    row = read_rows_by_id(lfw)[faces.rows["sample_id"][-1].as_py()]
    expected = norm_crop(cv2.imread(row["uri"]), np.reshape(row["landmarks"], (5, 2)))[..., ::-1]
    assert np.abs(crop.permute(1, 2, 0).numpy() * 255 - expected).mean() < 0.5
    assert label == row["label"]
    assert row["split"] == "test"
    assert row["role"] == "probe"


@pytest.fixture
def noisy_dataset(dataset):
    shutil.copy(dataset.photos / "001/1.png", dataset.photos / "000/mislabelled.png")
    Image.new("L", (1, 1)).save(dataset.photos / "000/dot.png")
    assert dataset.label()["000/mislabelled.png"]["flags"] == ["wrong_subject"]
    return dataset


def test_dataset_excludes_mislabelled_and_faceless_probes_by_default(noisy_dataset):
    assert len(faceworth.read_labels(noisy_dataset.output_directory)) == 32
    assert len(FaceDataset(noisy_dataset.output_directory)) == 24
    assert len(FaceDataset(noisy_dataset.output_directory, keep_wrong_subject=True)) == 25
    faces = FaceDataset(noisy_dataset.output_directory, no_face_as_zero=True)
    crops, labels = next(iter(torch.utils.data.DataLoader(faces, 32, num_workers=1)))
    assert crops.shape == (25, 3, 112, 112)
    assert (labels == 0).sum() == 1
    bands = np.digitize(labels, [26, 51, 76])
    totals = [faces.weights[bands == band].sum() for band in set(bands)]
    assert totals == pytest.approx([25 / len(totals)] * len(totals))


def sort_items(items):
    return sorted((crop.tobytes(), label) for crop, label in items)


def test_exports_contain_the_datasets_crops_and_labels(noisy_dataset):
    expected_items = sort_items(FaceDataset(noisy_dataset.output_directory, transform=np.asarray))
    for export_format in ("sdd-fiqa", "webdataset"):
        options = [f"--format={export_format}", f"--out={noisy_dataset.directory / export_format}"]
        assert main(["export", str(noisy_dataset.output_directory), *options]) == 0

    listed_items = []
    for line in (noisy_dataset.directory / "sdd-fiqa/labels.txt").read_text().splitlines():
        path, score = line.split()
        listed_items.append((np.asarray(Image.open(path)), float(score)))
    assert sort_items(listed_items) == expected_items

    shard_paths = [str(path) for path in (noisy_dataset.directory / "webdataset").iterdir()]
    shards = webdataset.WebDataset(shard_paths, shardshuffle=False)
    assert sort_items(shards.decode("rgb8").to_tuple("png", "cls")) == expected_items
    with pytest.raises(FaceworthError, match="--out"):
        faceworth.export(noisy_dataset.output_directory, "webdataset", noisy_dataset.photos)
