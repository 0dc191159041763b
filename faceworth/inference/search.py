"""The sequence of attempts that finds an image's face.

Most images need one attempt. An image without a confident detection, with a very small or large face, or whose face
needs more detail than its preview has, gets a follow-up task, which joins a later batch.
"""

import math
from typing import NamedTuple

import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE, add_boxes, compute_extent, compute_face_window, get_aligned_face
from faceworth.imaging.crops import Source, get_min_preview_box_width, select_crop_source, select_source
from faceworth.imaging.decode import ImageDecodeError, UprightImage, floor_to_power_of_two
from faceworth.imaging.variants import DegradationSpec, select_variant_source
from faceworth.inference.batches import FaceRequests, FaceResults
from faceworth.models.detectors import CANVAS_SIDE


class _Search(NamedTuple):
    """A detection on the whole image."""

    canvas_side: int
    border: float  # On each side, as a fraction of the image's longer side


# The border finds very tight crops, and the larger canvases find small faces.
_SEARCHES = (_Search(CANVAS_SIDE, 0.0), _Search(CANVAS_SIDE, 0.5), _Search(640, 0.0), _Search(1280, 0.0))
_MAX_UPSCALING = 1 / 0.6  # A larger canvas is tried only on an image that fills most of it.
# In pixels of the canvas. A face outside these limits is detected again in a window around it.
_MIN_RELIABLE_EXTENT = 40
_MAX_RELIABLE_EXTENT = 200
_REFINEMENT_WINDOW = 2.0  # In face extents. The face then fills half of the canvas.
_MIN_IMAGE_SIDE = 8  # The detector's finest stride
_MAX_OUTSIDE_LANDMARKS = 3  # With more beyond the image's edge, given landmarks belong to another image.
# Poor faces have a confidence below this, but so do noise, animals and flowers. Only a face is found again at another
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
    degradation_spec: DegradationSpec | None = None  # Embed this variant of `face`, in the variant's coordinates.
    confirmation_windows: tuple[float, ...] = ()  # `face` is discarded unless it is detected in one of them.

    @property
    def canvas_side(self) -> int:
        """The side of the detector's input in this attempt."""
        if self.face is not None:
            return CANVAS_SIDE
        return _SEARCHES[self.search_index].canvas_side


class Attempt(NamedTuple):
    """What to decode for a task, and where to detect. A detection outside the limits needs a follow-up."""

    source: Source
    face: np.ndarray | None = None
    window: tuple[float, ...] | None = None
    hint: np.ndarray | None = None
    min_box_width: float = -math.inf
    extent_limits: tuple[float, float] = (-math.inf, math.inf)


def create_image_task(
    uri: str,
    box: list[float] | None,
    landmarks: list[float] | None,
    may_be_aligned: bool,
    file_size: int = 0,
    degradation_spec: DegradationSpec | None = None,
) -> ImageTask:
    """Return the first task for an image. `landmarks` replace the detector, and a `box` alone selects a detection."""
    if not landmarks:
        hint = np.array(box) if box else None
        return ImageTask(uri, may_be_aligned, hint=hint, file_size=file_size)
    if not box:
        box = add_boxes(np.array([landmarks]))[0, :4].tolist()
    face = np.array([*box, *landmarks], np.float32)
    return ImageTask(
        uri, may_be_aligned, face=face, face_count=1, file_size=file_size, degradation_spec=degradation_spec
    )


def plan_attempt(task: ImageTask, image: UprightImage, has_detector: bool) -> Attempt:
    """Return what `task` needs of `image`. Raises ImageDecodeError if its landmarks lie outside the image."""
    if task.face is not None:
        return _plan_known_face(task, task.face, image)
    if min(image.size) < _MIN_IMAGE_SIDE:
        return Attempt(Source(image.preview_reduction))
    is_aligned = task.may_be_aligned and image.size == (ALIGNED_SIDE, ALIGNED_SIDE)
    if is_aligned or not has_detector:
        face = get_aligned_face(image.size).astype(np.float32)
        return Attempt(select_crop_source(image, face), face)
    return _plan_search(task, image)


def write_request(requests: FaceRequests, index: int, task: ImageTask, image: UprightImage, attempt: Attempt) -> None:
    """Write all fields of `attempt` but its pyramid's levels into the row `index` of `requests`."""
    requests.image_sizes[index] = image.size
    requests.face_counts[index] = task.face_count
    requests.ranks[index] = task.rank
    requests.min_box_widths[index] = attempt.min_box_width
    requests.extent_limits[index] = attempt.extent_limits
    if attempt.face is not None:
        requests.faces[index] = attempt.face
    if attempt.window is not None:
        requests.windows[index] = attempt.window
    if attempt.hint is not None:
        requests.hints[index] = attempt.hint


def create_follow_up(task: ImageTask, request: FaceRequests, result: FaceResults) -> ImageTask | None:
    """Return the task that continues an incomplete attempt, or None if the image has no face.

    `request` and `result` are the attempt's rows.
    """
    is_found = not np.isnan(result.faces).any()
    if task.confirmation_windows:
        return _continue_confirmation(task, is_found, request.image_sizes)
    if not is_found:
        return _create_next_search(task, request.image_sizes)
    min_extent, max_extent = request.extent_limits
    is_reliable = min_extent <= compute_extent(result.faces) <= max_extent
    return task._replace(
        face=result.faces.copy(),
        face_count=task.face_count if task.is_refinement else int(result.face_counts),
        is_refinement=not is_reliable,
        confirmation_windows=() if result.is_certain else _get_confirmation_windows(task),
        rank=0,
    )


def _plan_known_face(task: ImageTask, face: np.ndarray, image: UprightImage) -> Attempt:
    """Return the attempt that degrades, confirms, refines or crops `face`."""
    if task.degradation_spec:
        source, variant_face = select_variant_source(image, face, task.degradation_spec)
        return Attempt(source, variant_face)
    if task.confirmation_windows:
        source, window = _select_window(image, face, task.confirmation_windows[0])
        return Attempt(source, window=window, hint=face[:4], min_box_width=math.inf)
    if task.is_refinement:
        source, window = _select_window(image, face, _REFINEMENT_WINDOW)
        is_preview = source == Source(image.preview_reduction)
        min_box_width = get_min_preview_box_width(image) if is_preview else math.inf
        return Attempt(source, face, window, hint=face[:4], min_box_width=min_box_width)
    is_outside = (face[4:].reshape(-1, 2) > image.size).any(axis=1)
    if np.count_nonzero(is_outside) > _MAX_OUTSIDE_LANDMARKS:
        raise ImageDecodeError("the landmarks lie outside the image")
    return Attempt(select_crop_source(image, face), face)


def _plan_search(task: ImageTask, image: UprightImage) -> Attempt:
    """Return the attempt that detects faces in the whole image."""
    search = _SEARCHES[task.search_index]
    start = -search.border * max(image.size)
    stop = (1 + search.border) * max(image.size)
    step = (stop - start) / search.canvas_side
    # The larger canvases only detect, so that their rare images do not each cost a batch of the comparators.
    min_box_width = get_min_preview_box_width(image) if search.canvas_side == CANVAS_SIDE else math.inf
    return Attempt(
        Source(min(image.preview_reduction, floor_to_power_of_two(step))),
        window=(start, start, stop, stop),
        hint=task.hint,
        min_box_width=min_box_width,
        extent_limits=(_MIN_RELIABLE_EXTENT * step, _MAX_RELIABLE_EXTENT * step),
    )


def _select_window(image: UprightImage, face: np.ndarray, extent_count: float) -> tuple[Source, tuple[float, ...]]:
    """Return the source of a square of `extent_count` face extents around `face`, and that square."""
    radius = compute_extent(face) * extent_count / 2
    window = compute_face_window(face, radius)
    return select_source(image, window, 2 * radius / CANVAS_SIDE), tuple(window)


def _get_confirmation_windows(task: ImageTask) -> tuple[float, ...]:
    return _CONFIRMATION_WINDOWS if task.canvas_side == CANVAS_SIDE else _SMALL_FACE_CONFIRMATION_WINDOWS


def _continue_confirmation(task: ImageTask, is_confirmed: bool, image_size: np.ndarray) -> ImageTask | None:
    """Return the task that accepts the face, tries the next window, or discards the face and searches again."""
    if is_confirmed:
        return task._replace(confirmation_windows=())
    remaining_windows = task.confirmation_windows[1:]
    if remaining_windows:
        return task._replace(confirmation_windows=remaining_windows)
    task_without_face = task._replace(face=None, face_count=0, is_refinement=False, confirmation_windows=())
    return _create_next_search(task_without_face, image_size)


def _create_next_search(task: ImageTask, image_size: np.ndarray) -> ImageTask | None:
    """Return the next search that suits an image of `image_size`, or None if there is none."""
    if min(image_size) < _MIN_IMAGE_SIDE:
        return None
    for index in range(task.search_index + 1, len(_SEARCHES)):
        canvas_side = _SEARCHES[index].canvas_side
        if canvas_side == CANVAS_SIDE or max(image_size) * _MAX_UPSCALING > canvas_side:
            return task._replace(search_index=index)
    return None
