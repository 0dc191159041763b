import numpy as np
import pytest
from PIL import Image
from skimage.transform import SimilarityTransform

from faceworth.imaging.alignment import TEMPLATE, add_boxes, compute_alignment_transforms, compute_facenet_transforms
from faceworth.imaging.crops import MAX_SOURCE_SIDE, Source, select_crop_source
from faceworth.imaging.decode import EncodedImage
from faceworth.imaging.pyramid import compute_pyramid_bytes
from faceworth.inference.decode_buffers import DECODE_BUFFER_BYTES
from tests.helpers import encode_image


def create_face(random, scale, centre):
    transform = SimilarityTransform(scale=scale, rotation=random.uniform(-1, 1))
    centred_landmarks = TEMPLATE - 56 + random.normal(0, 2, (5, 2))
    landmarks = transform(centred_landmarks) + centre
    return add_boxes(landmarks.reshape(1, 10))


def resample_source(data, source, transforms, side):
    return source.resample(EncodedImage(data), transforms, side)


@pytest.mark.parametrize("seed", range(5))
def test_alignment_inverts_scikit_images_similarity(seed):
    face = create_face(np.random.default_rng(seed), 1 + seed, (300, 200))
    similarity = SimilarityTransform.from_estimate(face[0, 4:].reshape(5, 2), TEMPLATE)
    expected = np.linalg.inv(similarity.params)[:2]
    np.testing.assert_allclose(compute_alignment_transforms(face, 112)[0], expected, atol=1e-6)


def test_facenet_crop_is_padded_with_black():
    data = encode_image(Image.new("RGB", (128, 128), "white"))
    face = np.zeros((1, 14))
    face[0, :4] = (0, 0, 128, 128)
    crop = resample_source(data, Source(1), compute_facenet_transforms(face, 160), 160)
    np.testing.assert_array_equal(crop[..., 0], np.pad(np.full((128, 128), 255), 16))


@pytest.mark.parametrize("seed", range(8))
def test_crops_from_a_region_equal_those_from_the_whole_image(seed):
    random = np.random.default_rng(seed)
    data = encode_image(Image.fromarray(random.integers(0, 256, (2112, 2240, 3), np.uint8)), "BMP")
    face = create_face(random, random.uniform(0.3, 5), random.uniform(-50, 2200, 2))
    source = select_crop_source(EncodedImage(data), face[0])
    assert source.region
    for compute_transforms, side in ((compute_alignment_transforms, 112), (compute_facenet_transforms, 160)):
        transforms = compute_transforms(face, side)
        actual = resample_source(data, source, transforms, side)
        expected = resample_source(data, Source(source.reduction), transforms, side)
        assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("box", [(0, 0, 1, 9000), (-1e6, -1e6, -1e6 + 9, -1e6 + 9), (2e4, 2e4, 2e4 + 9, 2e4 + 9)])
def test_source_of_a_degenerate_face_fits_a_decode_buffer(box):
    image = EncodedImage(encode_image(Image.new("1", (9000, 9000))))
    source = select_crop_source(image, np.array([*box, *TEMPLATE.ravel() * 80]))
    max_source_bytes = compute_pyramid_bytes(MAX_SOURCE_SIDE, MAX_SOURCE_SIDE)
    assert 0 < source.compute_bytes(image) <= max_source_bytes <= DECODE_BUFFER_BYTES
