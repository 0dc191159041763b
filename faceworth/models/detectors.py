"""Face detectors: square RGB canvases in, candidate faces out."""

import threading
from collections.abc import Callable
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import FACE_LENGTH
from faceworth.imaging.arrays import Array, copy_to_host, select_indices
from faceworth.models.network import Network
from faceworth.schemas.job import Runtime

CANVAS_SIDE = 256  # Pixels of the canvas that every image is searched on first
MIN_CONFIDENCE = 0.3  # Low, because poor faces are what a quality model must see.
_MAX_CANDIDATES = 128  # A fixed number, so that a CUDA graph can contain the selection

# SCRFD's input is (RGB - mean) / std.
SCRFD_INPUT_MEAN = 127.5
SCRFD_INPUT_STD = 128
# Its outputs are the confidences, the box offsets and the landmark offsets, each at three strides.
_VALUES_PER_ANCHOR = (1, 4, 10)
_STRIDES = (8, 16, 32)
_ANCHORS_PER_POSITION = 2

# facenet-pytorch's defaults
_MTCNN_MIN_FACE_SIDE = 20
_MTCNN_STAGE_THRESHOLDS = [0.6, 0.7, 0.7]
_MTCNN_PYRAMID_FACTOR = 0.709


class Detector(Protocol):
    """A loaded detector. A CUDA graph can contain its calls if it `is_capturable`."""

    runtime: Runtime
    is_capturable: bool

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        """Return confidences (canvases, candidates), descending, and faces (canvases, candidates, FACE_LENGTH).

        Candidates may overlap, and may be below MIN_CONFIDENCE. Coordinates are in pixels of the canvas.
        """


class _CanvasNetwork(NamedTuple):
    network: Network
    anchors: Array  # x, y and stride of each anchor


class ScrfdDetector:
    """InsightFace's SCRFD. `load_network` is called once for each canvas side, and at once for CANVAS_SIDE."""

    is_capturable = True

    def __init__(self, load_network: Callable[[int], Network], upload: Callable[[np.ndarray], Array]) -> None:
        self._load_network = load_network
        self._upload = upload
        self._networks_by_side: dict[int, _CanvasNetwork] = {}
        self._lock = threading.Lock()
        self.runtime = self._get_network(CANVAS_SIDE).network.runtime

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        """Return the confidences and the faces of the best candidates, as `Detector` describes them."""
        xp = array_namespace(canvases)
        network, anchors = self._get_network(canvases.shape[1])
        outputs = network.run(canvases)
        confidences = _concatenate_strides(outputs[0:3], len(anchors))
        box_offsets = _concatenate_strides(outputs[3:6], len(anchors))
        landmark_offsets = _concatenate_strides(outputs[6:9], len(anchors))

        # An overflow anywhere makes all of that canvas's confidences NaN, instead of looking like an absent face.
        confidences = confidences[..., 0] + 0 * xp.sum(confidences, axis=1)
        order = xp.argsort(-confidences, axis=1)[:, :_MAX_CANDIDATES]
        confidences = xp.take_along_axis(confidences, order, axis=1)
        # The first column is always kept. Its mask is derived from `order`, so that no host data is uploaded.
        is_first_column = xp.cumulative_sum(order[0] >= 0) == 1
        columns = select_indices(xp.any(confidences > MIN_CONFIDENCE, axis=0) | is_first_column)
        order = order[:, columns]

        box_offsets = xp.take_along_axis(box_offsets, order[..., None], axis=1)
        landmark_offsets = xp.take_along_axis(landmark_offsets, order[..., None], axis=1)
        return confidences[:, columns], _decode_faces(anchors[order], box_offsets, landmark_offsets)

    def _get_network(self, side: int) -> _CanvasNetwork:
        with self._lock:
            if side not in self._networks_by_side:
                network = self._load_network(side)
                self._networks_by_side[side] = _CanvasNetwork(network, self._upload(_create_anchors(side)))
            return self._networks_by_side[side]


class MtcnnDetector:
    """facenet-pytorch's detector, whose weights come with that package."""

    runtime = Runtime("torch", "float32")
    is_capturable = False

    def __init__(self, device: str, upload: Callable[[np.ndarray], Array]) -> None:
        from facenet_pytorch import ONet, PNet, RNet

        self._device = device
        self._upload = upload
        self._stages = [_load_mtcnn_stage(stage_class, device) for stage_class in (PNet, RNet, ONet)]

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        """Return the confidences and the faces, as `Detector` describes them. Unused candidates are zeros."""
        candidates = np.zeros((len(canvases), _MAX_CANDIDATES, 1 + FACE_LENGTH), np.float32)
        # One at a time, because facenet-pytorch cannot stack results of different lengths under current NumPy.
        for index, canvas in enumerate(copy_to_host(canvases)):
            detections = self._detect_in_canvas(canvas)
            candidates[index, : len(detections)] = detections
        return self._upload(candidates[..., 0]), self._upload(candidates[..., 1:])

    def _detect_in_canvas(self, canvas: np.ndarray) -> np.ndarray:
        """Return rows of a confidence and a face, by descending confidence."""
        from facenet_pytorch.models.utils.detect_face import detect_face

        (boxes,), (landmarks,) = detect_face(
            canvas, _MTCNN_MIN_FACE_SIDE, *self._stages, _MTCNN_STAGE_THRESHOLDS, _MTCNN_PYRAMID_FACTOR, self._device
        )
        confidences = boxes[:, 4]
        detections = np.column_stack([confidences, boxes[:, :4], landmarks.reshape(-1, 10)])
        order = np.argsort(-detections[:, 0])
        return detections[order[:_MAX_CANDIDATES]]


def compute_scrfd_output_sizes(side: int) -> list[int]:
    """Return the number of values in each output of an SCRFD with landmarks, for one canvas of `side` pixels."""
    anchor_counts = [_ANCHORS_PER_POSITION * (side // stride) ** 2 for stride in _STRIDES]
    return [value_count * anchor_count for value_count in _VALUES_PER_ANCHOR for anchor_count in anchor_counts]


def _create_anchors(side: int) -> np.ndarray:
    """Return x, y and stride of each anchor, in the order of SCRFD's outputs."""
    positions = []
    for stride in _STRIDES:
        for y in range(0, side, stride):
            positions.extend([(x, y, stride) for x in range(0, side, stride)])
    return np.repeat(np.array(positions, np.float32), _ANCHORS_PER_POSITION, axis=0)


def _concatenate_strides(outputs: list[Array], anchor_count: int) -> Array:
    """Return one output of each stride as (canvases, anchors, values)."""
    xp = array_namespace(outputs[0])
    values = xp.concat(outputs, axis=1)
    return xp.reshape(values, (len(values), anchor_count, -1))


def _decode_faces(anchors: Array, box_offsets: Array, landmark_offsets: Array) -> Array:
    """Return faces from offsets in strides. A box's offsets are the distances from the anchor to its four edges."""
    xp = array_namespace(anchors)
    canvas_count, candidate_count, _ = anchors.shape
    offsets = xp.concat([-box_offsets[..., :2], box_offsets[..., 2:], landmark_offsets], axis=2)
    offsets = xp.reshape(offsets, (canvas_count, candidate_count, -1, 2))
    points = anchors[..., None, :2] + offsets * anchors[..., None, 2:]
    return xp.reshape(points, (canvas_count, candidate_count, FACE_LENGTH))


def _load_mtcnn_stage(stage_class: Any, device: str) -> Any:
    """Return one network of MTCNN. It would load its own weights in a way that current torch rejects."""
    from faceworth.models.checkpoints import load_state_dict

    stage = stage_class(pretrained=False).to(device).requires_grad_(False)
    stage.load_state_dict(load_state_dict(f"{files('facenet_pytorch')}/data/{stage_class.__name__.lower()}.pt"))
    return stage
