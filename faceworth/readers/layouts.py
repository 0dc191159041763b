"""The file naming of well-known data sets. Each pattern is searched in a `sample_id`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from faceworth.filesystem.directories import is_hidden

DEFAULT_LAYOUT = "folders"  # A directory for each subject
IMAGE_NAME_PATTERN = (
    r"(?i)\.(?:jpe?g|jpe|jfif|png|bmp|gif|p[bgpn]m|webp|tiff?|jp2|j2[kc]|jp[xf]|avif|hei[cf])(?:\.bz2)?$"
)

_IMAGE_NAME = re.compile(IMAGE_NAME_PATTERN)
_SPLIT_NAME = re.compile(
    r"(?i)(?:train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?)(?:[-_ ]?(?:set|data|images))?"
)
_MIN_MATCHING_FRACTION = 0.8  # A data set in a known layout may also contain a few other images.


@dataclass(frozen=True)
class Layout:
    """A data set's file naming. Its patterns must be valid in Python and in RE2, which Arrow runs."""

    sample_pattern: str  # Matches the files that are samples. Its only group, `subject`, is the subject.
    excluded_pattern: str | None = None  # Matches the data set's other images, even if `sample_pattern` does
    candidate_pattern: str = ""  # Matches the samples that may be selected as references
    detection_pattern: str | None = None  # Matches the data set's files, if not all of them are samples
    landmark_files: tuple[str, ...] = ()  # Tables that locate the subject's face, in or beside the input directory


_GREY_FERET = r"(?:^|/)\d{5}[a-z]{2}\d{3}[a-z]?_\d{6}[^/]+$"
LAYOUTS = {
    "feret": Layout(
        sample_pattern=r"(?:^|/)(?P<subject>\d{5})_\d{6}_[a-z]{2}(?:_[a-z])?\.[^/]+$",
        excluded_pattern=rf"(?:^|/)(?:smaller|thumbnails)/|{_GREY_FERET}",
        candidate_pattern=r"_\d{6}_fa[_.]",
        detection_pattern=rf"(?:^|/)\d{{5}}_\d{{6}}_[a-z]{{2}}[^/]+$|{_GREY_FERET}",
    ),
    "frgc": Layout(
        sample_pattern=r"(?:^|/)(?P<subject>\d{5})d\d+\.[^/]+$",
        excluded_pattern=r"(?:^|/)(?:Spring|Fall)\d{4}range/",
    ),
    "meds": Layout(sample_pattern=r"(?:^|/)(?P<subject>S\d{3})-\d\d-t10_\d\d\.[^/]+$"),
    "multipie": Layout(
        # <subject>_<session>_<recording>_<camera>_<light>, and highres/<subject>/<subject>_<recording>
        sample_pattern=r"(?:^|/)(?P<subject>\d{3})_\d\d(?:_\d\d_\d{3}_\d\d)?\.[^/]+$",
        # Camera 051 is frontal. Each session's first recording is neutral, as is the second of session 4.
        candidate_pattern=r"(?:_\d\d_01|_04_02)_051_\d\d\.[^/]+$|(?:/\d{3}_01|04/highres/\d{3}/\d{3}_02)\.[^/]+$",
        detection_pattern=r"(?:(?:^|/)\d{3}_\d\d_\d\d_\d{3}|(?:^|/)highres/\d{3}/\d{3})_\d\d\.[^/]+$",
    ),
    "vggface2": Layout(
        sample_pattern=r"(?:^|/)(?P<subject>n\d{6})/\d{4}_\d\d\.[^/]+$",
        landmark_files=("bb_landmark/loose_landmark_train.csv", "bb_landmark/loose_landmark_test.csv"),
    ),
}
_DIRECTORY_PER_SUBJECT = Layout(sample_pattern=r"^(?s:(?P<subject>.*)/)?")


def is_image_name(name: str) -> bool:
    """Return whether `name` ends in the extension of a supported image format."""
    return _IMAGE_NAME.search(name) is not None


def is_split_name(name: str) -> bool:
    """Return whether `name` is that of a training, validation or test split."""
    return _SPLIT_NAME.fullmatch(name) is not None


def is_hidden_path(path: str) -> bool:
    """Return whether any component of the relative `path` is hidden."""
    return any(map(is_hidden, path.split("/")))


def get_layout(name: str) -> Layout:
    """Return the layout `name`, or else that with a directory for each subject."""
    return LAYOUTS.get(name, _DIRECTORY_PER_SUBJECT)


def detect_layout(sample_ids: Sequence[str]) -> str:
    """Return the name of the first layout that matches more than 80% of `sample_ids`, or else DEFAULT_LAYOUT."""
    for name, layout in LAYOUTS.items():
        pattern = re.compile(layout.detection_pattern or layout.sample_pattern)
        matching_ids = [sample_id for sample_id in sample_ids if pattern.search(sample_id)]
        if len(matching_ids) > _MIN_MATCHING_FRACTION * len(sample_ids):
            return name
    return DEFAULT_LAYOUT
