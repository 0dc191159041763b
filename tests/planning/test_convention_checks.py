"""The convention check on real faces. benchmarks/convention_check.py measures its error rates."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from benchmarks.convention_check import CONDITIONS
from faceworth import FaceworthError
from faceworth.inference import convention_check

SUBJECT_COUNT = 10
IMAGES_PER_SUBJECT = 3


@pytest.fixture
def write_photos(data_directory, tmp_path):
    """A function that writes LFW's first subjects in one of CONDITIONS, to the same paths each time."""
    paths_by_subject = []
    for subject_directory in sorted(data_directory.glob("data/lfw/*/")):
        subject_paths = sorted(subject_directory.iterdir())
        if len(subject_paths) >= IMAGES_PER_SUBJECT:
            paths_by_subject.append(subject_paths[:IMAGES_PER_SUBJECT])

    def write_in_condition(condition):
        for subject, paths in enumerate(paths_by_subject[:SUBJECT_COUNT]):
            directory = tmp_path / f"faces/{subject}"
            directory.mkdir(parents=True, exist_ok=True)
            for index, path in enumerate(paths):
                pixels = CONDITIONS[condition](np.asarray(Image.open(path), np.float32))
                Image.fromarray(pixels.round().astype(np.uint8)).save(directory / f"{index}.bmp")
        return tmp_path / "faces"

    return write_in_condition


@pytest.fixture
def options(real_models):
    comparators = {"arcface": real_models["comparators"]["arcface"]}
    return real_models | {"comparators": comparators, "references": [], "precision": "float32"}


@pytest.fixture
def embedded_counts(monkeypatch):
    """The number of crops in each of the check's calls of a network."""
    counts = []
    preprocess_crops = convention_check.preprocess_crops

    def count_crops(crops, convention):
        counts.append(len(crops))
        return preprocess_crops(crops, convention)

    monkeypatch.setattr(convention_check, "preprocess_crops", count_crops)
    return counts


@pytest.mark.parametrize("condition", ["dark", "flat", "grey"])
def test_unusual_photos_do_not_reject_the_right_convention(dataset, write_photos, options, embedded_counts, condition):
    assert dataset.plan(write_photos(condition), **options).pending_image_count == 30
    assert embedded_counts


def test_result_is_cached_only_for_the_same_images(dataset, write_photos, options, embedded_counts):
    model = onnx.load(options["comparators"]["arcface"])
    kernel = next(tensor for tensor in model.graph.initializer if tensor.name == model.graph.node[0].input[1])
    bgr_weights = numpy_helper.to_array(kernel)[:, ::-1].copy()
    kernel.CopyFrom(numpy_helper.from_array(bgr_weights, kernel.name))
    onnx.save(model, dataset.network)
    options["comparators"] = {"arcface": dataset.network}

    photos = write_photos("flat")
    originals = {path: path.read_bytes() for path in photos.glob("*/*")}
    for path in originals:
        path.write_bytes(b"unreadable")
    dataset.plan(photos, **options)  # These files give no evidence, which must not decide the next run.
    for path, data in originals.items():
        path.write_bytes(data)
    expected_message = "--preprocess arcface=bgr,mean=127.5"
    embedded_counts.clear()
    with pytest.raises(FaceworthError, match=expected_message):
        dataset.plan(photos, **options)
    assert embedded_counts

    embedded_counts.clear()
    with pytest.raises(FaceworthError, match=expected_message):
        dataset.plan(photos, **options)
    assert not embedded_counts
