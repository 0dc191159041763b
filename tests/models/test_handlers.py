"""The interface of a kind of model."""

import numpy as np
import pytest
from PIL import Image

import faceworth
from faceworth import FaceworthError
from faceworth.models import handlers
from faceworth.models.comparators import add_null_serfiq, crop_aligned_faces
from faceworth.models.handlers.base import ComparatorHandler
from faceworth.schemas.job import ModelSpec, Runtime
from tests.helpers import compute_cosine

SIDE = 16  # Of the synthetic images, so that a crop is the image itself


class PixelComparator:
    runtime = Runtime("numpy", "float32")
    dimension = SIDE * SIDE
    is_capturable = False

    def embed_faces(self, pyramids, faces):
        crops = crop_aligned_faces(pyramids, faces, SIDE)
        return add_null_serfiq(crops[..., 0].reshape(len(crops), -1).astype(np.float32) - 128)


class PixelHandler(ComparatorHandler):
    """A kind that the package does not know."""

    kind = "pixels"

    def accepts(self, name, file):
        return name == self.kind and not file

    def resolve(self, request):
        return ModelSpec(request.name, self.kind)

    def get_dimension(self, spec):
        return PixelComparator.dimension

    def load_comparator(self, spec, context):
        return PixelComparator()


@pytest.fixture
def pixel_handler():
    handlers.COMPARATOR_HANDLERS.append(PixelHandler())
    yield
    handlers.COMPARATOR_HANDLERS.pop()


def read_centred_pixels(path):
    return np.asarray(Image.open(path), float).ravel() - 128


def test_new_comparator_kind_needs_only_its_handler(dataset, pixel_handler):
    labels = dataset.label(comparators="pixels")

    reference = read_centred_pixels(dataset.photos / "000/0.png")
    for index in range(1, 5):
        expected = compute_cosine(reference, read_centred_pixels(dataset.photos / f"000/{index}.png"))
        assert labels[f"000/{index}.png"]["mated_mean_pixels"] == pytest.approx(expected, abs=1e-4)
    model = faceworth.read_run(dataset.output_directory).comparators["pixels"]
    assert (model["kind"], model["backend"], model["width"]) == ("pixels", "numpy", SIDE * SIDE)


def test_unknown_kind_is_an_error_that_names_it():
    with pytest.raises(FaceworthError, match="kind 'pixels'"):
        handlers.get_handler("pixels")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("onnx", ["float16", "bfloat16", "int8"]),
        ("scrfd", ["float16", "float32", "float32"]),
        ("mtcnn", ["float32", "float32", "float32"]),
        ("quality", ["float32", "float32", "float32"]),
    ],
)
def test_kind_selects_its_precision(kind, expected):
    handler = handlers.get_handler(kind)
    assert [handler.select_precision(planned) for planned in ("float16", "bfloat16", "int8")] == expected
