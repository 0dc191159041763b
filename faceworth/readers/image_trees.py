"""What directories and zip archives share: the paths of their image files determine the subjects."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.layouts import detect_layout, get_layout
from faceworth.readers.published_boxes import PublishedBoxes
from faceworth.readers.reader import Reader, SubjectOrigin
from faceworth.readers.subject_patterns import match_subjects
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles, SkipReason

BATCH_FILE_COUNT = 4096  # Enough to amortise each Arrow call, and few enough to detect a layout from the first batch
_LAYOUT_SAMPLE_SIZE = 500  # Enough files to outnumber a few stray images, and quick to match in Python


class ImageTreeReader(Reader):
    """Applies a layout to a tree of image files. A subclass only lists those files."""

    subject_origin = SubjectOrigin.DIRECTORY

    def __init__(self, source: Input, options: JobOptions) -> None:
        super().__init__(source, options)
        self._boxes: PublishedBoxes | None = None
        self._boxes_lock = threading.Lock()

    @abstractmethod
    def list_image_files(self, path_range: PathRange, skipped: SkippedFiles) -> Iterator[pa.Table]:
        """Yield the sample_id, uri and change_token of each image, and count the other files in `skipped`."""

    def list_rows(
        self, job: Job, split: InputSplit, path_range: PathRange, skipped: SkippedFiles
    ) -> Iterator[pa.Table]:
        """Yield the images that fit the layout, with their subjects and their published boxes."""
        boxes = self._load_boxes()
        for images in self.list_image_files(path_range, skipped):
            samples = select_samples(images, self.source, skipped)
            yield samples.append_column("box", [boxes.find_boxes(samples["sample_id"])])

    def resolve_layout(self) -> Input | None:
        """Return the input with the layout of its first images, or None if it has no images.

        Raises:
            FaceworthError: If `--subject` does not match one of these images.
        """
        images = self._list_first_images()
        if images is None:
            return None
        layout: str = self.options.layout
        if layout == "auto":
            layout = detect_layout(images["sample_id"].to_pylist())
        source = replace(self.source, layout=layout)
        if self.options.subject:  # Fail before a job is submitted, and name the same image each time.
            samples = select_samples(images, source, SkippedFiles())
            match_subjects(self.options.subject, samples["sample_id"].to_pylist(), source)
        return source

    def _list_first_images(self) -> pa.Table | None:
        for images in self.list_image_files(PathRange(), SkippedFiles()):
            if len(images) > 0:
                return images.slice(0, _LAYOUT_SAMPLE_SIZE)
        return None

    def _load_boxes(self) -> PublishedBoxes:
        with self._boxes_lock:
            if self._boxes is None:
                self._boxes = PublishedBoxes(self.source)
            return self._boxes


def select_samples(images: pa.Table, source: Input, skipped: SkippedFiles) -> pa.Table:
    """Return the `images` that are samples in the layout of `source`, with their subject and is_candidate.

    An image that is in no subdirectory has no subject.
    """
    layout = get_layout(source.layout)
    if layout.excluded_pattern:
        is_excluded = pc.match_substring_regex(images["sample_id"], layout.excluded_pattern)
        images = filter_files(images, pc.invert(is_excluded), partial(skipped.add, SkipReason.EXCLUDED_BY_LAYOUT))
    matches = pc.extract_regex(images["sample_id"], layout.sample_pattern)
    subjects = pc.struct_field(matches, "subject")
    subjects = pc.if_else(pc.equal(subjects, ""), None, subjects)
    images = images.append_column("subject", subjects)
    images = filter_files(images, matches.is_valid(), partial(skipped.add, SkipReason.OUTSIDE_LAYOUT))
    is_candidate = pc.match_substring_regex(images["sample_id"], layout.candidate_pattern)
    return images.append_column("is_candidate", is_candidate)


def filter_files(files: pa.Table, mask: pa.Array, on_skip: Callable[[str], None]) -> pa.Table:
    """Return the rows for which `mask` is true, and call `on_skip` with the sample_id of each other row."""
    skipped_names = files["sample_id"].filter(pc.invert(mask))
    for name in skipped_names.to_pylist():
        on_skip(name)
    return files.filter(mask)
