import cv2
import numpy as np
import onnxruntime
import pytest
from insightface.model_zoo.arcface_onnx import ArcFaceONNX
from insightface.model_zoo.scrfd import SCRFD
from insightface.utils.face_align import norm_crop

from faceworth.imaging.crops import decode_aligned_crop
from faceworth.inference.cpu_loading import load_cpu_network
from faceworth.inference.face_selection import suppress_overlaps
from faceworth.models.comparators import NeuralComparator
from faceworth.models.detectors import ScrfdDetector
from tests.helpers import compute_cosine
from tests.inference.helpers import FLOAT32, create_spec


@pytest.fixture(scope="module")
def paths(data_directory):
    return sorted((data_directory / "data/lfw").rglob("*.jpg"))[::40]


def load_insightface_model(model_class, path, **options):
    model = model_class(str(path), onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]))
    model.prepare(0, **options)
    return model


@pytest.mark.parametrize(("file", "side"), [("det_500m.onnx", 256), ("scrfd_2.5g_kps.onnx", 640)])
def test_detections_equal_insightface(data_directory, paths, file, side):
    canvases = np.stack([cv2.resize(cv2.imread(str(path)), (side, side)) for path in paths])
    reference = load_insightface_model(SCRFD, data_directory / "models" / file, input_size=(side, side), det_thresh=0.3)
    spec = create_spec(data_directory / "models" / file, "scrfd")
    detector = ScrfdDetector(lambda side: load_cpu_network(spec, "float32", side), np.asarray)
    confidences, faces = detector.detect_faces(canvases[..., ::-1].copy())
    is_kept = suppress_overlaps(confidences, faces)
    assert is_kept.sum(axis=1).max() > 1
    for canvas, *columns, mask in zip(canvases, confidences, faces, is_kept, strict=True):
        boxes, landmarks = reference.detect(canvas)
        expected = np.column_stack([boxes[:, 4], boxes[:, :4], landmarks.reshape(-1, 10)])
        np.testing.assert_allclose(np.column_stack(columns)[mask], expected, atol=0.01)


def test_crops_and_embeddings_equal_insightface(real_models, paths):
    path = real_models["comparators"]["arcface"]
    detector = load_insightface_model(SCRFD, real_models["detector"], input_size=(256, 256), det_thresh=0.3)
    reference = load_insightface_model(ArcFaceONNX, path)
    spec = create_spec(path)
    comparator = NeuralComparator(spec, load_cpu_network(spec, "float32"), FLOAT32, np.asarray)
    for image_path in paths:
        image = cv2.imread(str(image_path))
        (box,), (landmarks,) = detector.detect(image, max_num=1)
        crop = decode_aligned_crop(image_path.read_bytes(), np.append(box[:4], landmarks))
        expected_crop = norm_crop(image, landmarks)
        assert np.abs(crop[..., ::-1].astype(int) - expected_crop).mean() < 0.01
        expected = reference.get_feat(expected_crop)[0]
        assert compute_cosine(comparator.embed_crops(crop[None])[0][0], expected) > 0.99999
