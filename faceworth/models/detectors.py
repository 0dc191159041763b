"""Face detectors: square RGB canvases in, candidate faces out."""

import threading
from collections.abc import Callable
from importlib.resources import files
from typing import Protocol

import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.alignment import FACE_LENGTH
from faceworth.imaging.arrays import Array, copy_to_host, select_indices
from faceworth.models.network import Network
from faceworth.schemas.job import Runtime

CANVAS_SIDE = 256  # Pixels of the canvas that every image is searched on first
MIN_CONFIDENCE = 0.3  # Low, because poor faces are what a quality model must see.
_MAX_CANDIDATES = 128
_STRIDES = (8, 16, 32)
_ANCHORS_PER_POSITION = 2


class Detector(Protocol):
    runtime: Runtime
    is_capturable: bool

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        """Return confidences (canvases, candidates), descending, and faces (canvases, candidates, FACE_LENGTH).

        Candidates may overlap, and may be below MIN_CONFIDENCE. Coordinates are in pixels of the canvas.
        """


class ScrfdDetector:
    """InsightFace's SCRFD. `load_network` is called once for each canvas side, and at once for CANVAS_SIDE."""

    is_capturable = True

    def __init__(self, load_network: Callable[[int], Network], upload: Callable[[np.ndarray], Array]) -> None:
        self._load_network, self._upload = load_network, upload
        self._networks_by_side: dict[int, tuple[Network, Array]] = {}
        self._lock = threading.Lock()
        network, _ = self._get_network(CANVAS_SIDE)
        self.runtime = network.runtime

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        xp, (network, anchors) = array_namespace(canvases), self._get_network(canvases.shape[1])
        outputs = network.run(canvases)
        confidences, box_offsets, landmark_offsets = (
            xp.reshape(xp.concat(outputs[start : start + 3], axis=1), (len(canvases), len(anchors), -1))
            for start in (0, 3, 6)
        )
        # An overflow anywhere makes all of that canvas's confidences NaN, instead of looking like an absent face.
        confidences = confidences[..., 0] + 0 * xp.sum(confidences, axis=1)
        order = xp.argsort(-confidences, axis=1)[:, :_MAX_CANDIDATES]
        confidences = xp.take_along_axis(confidences, order, axis=1)
        is_candidate = xp.any(confidences > MIN_CONFIDENCE, axis=0) | (xp.cumulative_sum(order[0] >= 0) == 1)
        columns = select_indices(is_candidate)
        order = order[:, columns]
        boxes, landmarks = (
            xp.take_along_axis(offsets, order[..., None], axis=1) for offsets in (box_offsets, landmark_offsets)
        )
        offsets = xp.reshape(xp.concat([-boxes[..., :2], boxes[..., 2:], landmarks], axis=2), (*order.shape, -1, 2))
        points = anchors[order][..., None, :2] + offsets * anchors[order][..., None, 2:]
        return confidences[:, columns], xp.reshape(points, (*order.shape, FACE_LENGTH))

    def _get_network(self, side: int) -> tuple[Network, Array]:
        """Return the network for `side`, and x, y and stride of each of its anchors."""
        with self._lock:
            if side not in self._networks_by_side:
                positions = [(x, y, s) for s in _STRIDES for y in range(0, side, s) for x in range(0, side, s)]
                anchors = np.repeat(np.array(positions, np.float32), _ANCHORS_PER_POSITION, axis=0)
                self._networks_by_side[side] = self._load_network(side), self._upload(anchors)
            return self._networks_by_side[side]


class MtcnnDetector:
    """facenet-pytorch's detector, whose weights come with that package."""

    runtime, is_capturable = Runtime("torch", "float32"), False

    def __init__(self, device: str, upload: Callable[[np.ndarray], Array]) -> None:
        from facenet_pytorch import ONet, PNet, RNet

        from faceworth.models.checkpoints import load_state_dict

        self._device, self._upload = device, upload
        # The stages would load their own weights in a way that current torch rejects.
        self._stages = [stage(pretrained=False).to(device).requires_grad_(False) for stage in (PNet, RNet, ONet)]
        for stage in self._stages:
            stage.load_state_dict(load_state_dict(f"{files('facenet_pytorch')}/data/{type(stage).__name__.lower()}.pt"))

    def detect_faces(self, canvases: Array) -> tuple[Array, Array]:
        from facenet_pytorch.models.utils.detect_face import detect_face

        candidates = np.zeros((len(canvases), _MAX_CANDIDATES, 1 + FACE_LENGTH), np.float32)
        # One at a time, because facenet-pytorch cannot stack results of different lengths under current NumPy.
        for rows, canvas in zip(candidates, copy_to_host(canvases), strict=True):
            (boxes,), (landmarks,) = detect_face(canvas, 20, *self._stages, [0.6, 0.7, 0.7], 0.709, self._device)
            faces = np.column_stack([boxes[:, 4], boxes[:, :4], landmarks.reshape(-1, 10)])
            rows[: len(faces)] = faces[np.argsort(-faces[:, 0])][:_MAX_CANDIDATES]
        return self._upload(candidates[..., 0]), self._upload(candidates[..., 1:])
