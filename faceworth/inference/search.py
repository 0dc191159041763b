"""The sequence of attempts that finds an image's face.

Most images need one attempt. An image without a confident detection, with a very small or large face, or whose face
needs more detail than its preview has, gets a follow-up task, which joins a later batch.
"""

import math
from typing import NamedTuple

import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE, add_boxes, get_aligned_face
from faceworth.imaging.crops import Source, get_min_preview_box_width, select_crop_source, select_source
from faceworth.imaging.decode import EncodedImage, ImageDecodeError, floor_to_power_of_two
from faceworth.imaging.variants import Recipe, select_variant_source
from faceworth.inference.batches import FaceRequests, FaceResults
from faceworth.models.detectors import CANVAS_SIDE

# The canvas side, and the border as a fraction of the image's longer side. The border finds very tight crops, and the
# larger canvases find small faces.
_SEARCHES = ((CANVAS_SIDE, 0.0), (CANVAS_SIDE, 0.5), (640, 0.0), (1280, 0.0))
_MAX_UPSCALING = 1 / 0.6  # A larger canvas is tried only on an image that fills most of it.
_RELIABLE_EXTENTS = 40, 200  # In pixels of the canvas. Any other face is detected again in a window around it.
_REFINEMENT_WINDOW = 2.0  # In face extents
_MIN_IMAGE_SIDE = 8
# Below this confidence lie poor faces, but also noise, animals and flowers. Only a face is found again at another
# scale, so such a detection must be repeated in one of these windows, whose sides are in face extents.
CERTAIN_CONFIDENCE = 0.5
_CONFIRMATION_WINDOWS = (4.0, 8.0, 2.0)
_SMALL_FACE_CONFIRMATION_WINDOWS = (4.0, 8.0)  # Enlarged further, a few pixels of noise can look like a face.


class ImageTask(NamedTuple):
    """One attempt at one image. Without a `face` the detector runs, and a `hint` box selects among its detections."""

    uri: str
    may_be_aligned: bool = False  # Then a 112 x 112 image is an aligned crop.
    hint: np.ndarray | None = None
    face: np.ndarray | None = None
    face_count: int = 0  # 0 for a face that was not detected or given, because the image came aligned
    search_index: int = 0
    is_refinement: bool = False  # Detect `face` again, at a suitable scale
    rank: int = 0  # 0 for the primary face of a group photo, 1 for the next, and so on
    file_size: int = 0  # From the listing; 0 if unknown
    recipe: Recipe | None = None  # Embed this variant of `face`. The result is in the variant's coordinates.
    confirmation_windows: tuple[float, ...] = ()  # `face` is discarded unless it is detected in one of them.

    @property
    def canvas_side(self) -> int:
        return _SEARCHES[self.search_index][0] if self.face is None else CANVAS_SIDE


def create_image_task(
    uri: str,
    box: list[float] | None,
    landmarks: list[float] | None,
    may_be_aligned: bool,
    file_size: int = 0,
    recipe: Recipe | None = None,
) -> ImageTask:
    """Landmarks are used as they are. A box alone selects among the detections."""
    if not landmarks:
        return ImageTask(uri, may_be_aligned, np.array(box) if box else None, file_size=file_size)
    face = np.array(box + landmarks if box else add_boxes(np.array([landmarks]))[0], np.float32)
    return ImageTask(uri, may_be_aligned, face=face, face_count=1, file_size=file_size, recipe=recipe)


class Attempt(NamedTuple):
    """What to decode for a task, and where to detect. A detection outside the limits needs a follow-up."""

    source: Source
    face: np.ndarray | None = None
    window: tuple[float, ...] | None = None
    hint: np.ndarray | None = None
    min_box_width: float = -math.inf
    extent_limits: tuple[float, float] = -math.inf, math.inf


def plan_attempt(task: ImageTask, image: EncodedImage, has_detector: bool) -> Attempt:
    preview = Source(image.preview_reduction)
    if task.face is not None and task.recipe:
        return Attempt(*select_variant_source(image, task.face, task.recipe))
    if task.face is not None and task.confirmation_windows:
        source, window = _select_window(image, task.face, task.confirmation_windows[0])
        return Attempt(source, None, window, task.face[:4], min_box_width=math.inf)
    if task.face is not None and task.is_refinement:
        source, window = _select_window(image, task.face, _REFINEMENT_WINDOW)
        min_box_width = get_min_preview_box_width(image) if source == preview else math.inf
        return Attempt(source, task.face, window, task.face[:4], min_box_width)
    if task.face is not None:
        if ((task.face[4::2] > image.size[0]) | (task.face[5::2] > image.size[1])).sum() > 3:
            raise ImageDecodeError("the landmarks lie outside the image")
        return Attempt(select_crop_source(image, task.face), task.face)
    if min(image.size) < _MIN_IMAGE_SIDE:
        return Attempt(preview)
    if not has_detector or (task.may_be_aligned and image.size == (ALIGNED_SIDE, ALIGNED_SIDE)):
        face = get_aligned_face(image.size).astype(np.float32)
        return Attempt(select_crop_source(image, face), face)
    side, border = _SEARCHES[task.search_index]
    start, stop = -border * max(image.size), (1 + border) * max(image.size)
    step = (stop - start) / side
    # The larger canvases only detect, so that their rare images do not each cost a batch of the comparators.
    min_box_width = get_min_preview_box_width(image) if side == CANVAS_SIDE else math.inf
    source = Source(min(preview.reduction, floor_to_power_of_two(step)))
    extent_limits = _RELIABLE_EXTENTS[0] * step, _RELIABLE_EXTENTS[1] * step
    return Attempt(source, None, (start, start, stop, stop), task.hint, min_box_width, extent_limits)


def _select_window(image: EncodedImage, face: np.ndarray, extent_count: float) -> tuple[Source, tuple[float, ...]]:
    """Return a square of `extent_count` face extents around `face`, and the source to resample it from."""
    centre = (face[:2] + face[2:4]) / 2
    radius = _get_extent(face) * extent_count / 2
    window = np.concatenate([centre - radius, centre + radius])
    return select_source(image, window, 2 * radius / CANVAS_SIDE), tuple(window)


def create_follow_up(task: ImageTask, request: FaceRequests, result: FaceResults) -> ImageTask | None:
    """Return the task that continues an incomplete attempt, or None if the image has no face.

    `request` and `result` are the attempt's rows.
    """
    is_found = not np.isnan(result.faces).any()
    if task.confirmation_windows:
        remaining_windows = () if is_found else task.confirmation_windows[1:]
        if is_found or remaining_windows:
            return task._replace(confirmation_windows=remaining_windows)
        task = task._replace(face=None, face_count=0, is_refinement=False, confirmation_windows=())
    if not is_found:
        return _create_next_search(task, request.image_sizes)
    min_extent, max_extent = request.extent_limits
    windows = _CONFIRMATION_WINDOWS if task.canvas_side == CANVAS_SIDE else _SMALL_FACE_CONFIRMATION_WINDOWS
    return task._replace(
        face=result.faces.copy(),
        face_count=task.face_count if task.is_refinement else int(result.face_counts),
        is_refinement=not min_extent <= _get_extent(result.faces) <= max_extent,
        confirmation_windows=() if result.is_certain else windows,
        rank=0,
    )


def _create_next_search(task: ImageTask, image_size: np.ndarray) -> ImageTask | None:
    for index, (side, _) in enumerate(_SEARCHES):
        is_useful = side == CANVAS_SIDE or max(image_size) * _MAX_UPSCALING > side
        if index > task.search_index and is_useful and min(image_size) >= _MIN_IMAGE_SIDE:
            return task._replace(search_index=index)
    return None


def _get_extent(face: np.ndarray) -> float:
    return max(face[2] - face[0], face[3] - face[1], 1)
