"""The file naming of well-known data sets. Each pattern is searched in a `sample_id`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

is_image_name = re.compile(
    r"(?i)\.(?:jpe?g|jpe|jfif|png|bmp|gif|p[bgpn]m|webp|tiff?|jp2|j2[kc]|jp[xf]|avif|hei[cf])(?:\.bz2)?$"
).search


@dataclass(frozen=True)
class Layout:
    sample_pattern: str  # Matches the files that are samples. Its first group is the subject.
    candidate_pattern: str = ""  # Matches the samples that may be selected as references
    detection_pattern: str | None = None  # Matches the data set's files, if not all of them are samples
    landmark_files: tuple[str, ...] = ()  # Tables that locate the subject's face, in or beside the input directory


LAYOUTS = {
    "feret": Layout(
        sample_pattern=r"^(?!(?:.*/)?(?:smaller|thumbnails)/)(?:.*/)?(\d{5})_\d{6}_[a-z]{2}(?:_[a-z])?\.[^/]+$",
        candidate_pattern=r"_\d{6}_fa[_.]",
        detection_pattern=r"(?:^|/)\d{5}(?:_\d{6}_[a-z]{2}|[a-z]{2}\d{3}[a-z]?_\d{6})[^/]+$",
    ),
    "frgc": Layout(
        sample_pattern=r"^(?!(?:.*/)?(?:Spring|Fall)\d{4}range/)(?:.*/)?(\d{5})d\d+\.[^/]+$",
        detection_pattern=r"(?:^|/)\d{5}d\d+\.[^/]+$",
    ),
    "meds": Layout(sample_pattern=r"(?:^|/)(S\d{3})-\d\d-t10_\d\d\.[^/]+$"),
    "multipie": Layout(
        # <subject>_<session>_<recording>_<camera>_<light>, and highres/<subject>/<subject>_<recording>
        sample_pattern=r"(?:^|/)(\d{3})_\d\d(?:_\d\d_\d{3}_\d\d)?\.[^/]+$",
        # Camera 051 is frontal. Each session's first recording is neutral, as is the second of session 4.
        candidate_pattern=r"(?:_\d\d_01|_04_02)_051_\d\d\.[^/]+$|(?:/\d{3}_01|04/highres/\d{3}/\d{3}_02)\.[^/]+$",
        detection_pattern=r"(?:(?:^|/)\d{3}_\d\d_\d\d_\d{3}|(?:^|/)highres/\d{3}/\d{3})_\d\d\.[^/]+$",
    ),
    "vggface2": Layout(
        sample_pattern=r"(?:^|/)(n\d{6})/\d{4}_\d\d\.[^/]+$",
        landmark_files=("bb_landmark/loose_landmark_train.csv", "bb_landmark/loose_landmark_test.csv"),
    ),
}
_DIRECTORY_PER_SUBJECT = Layout(sample_pattern=r"^(?s:(.*)/)?")


def get_layout(name: str) -> Layout:
    return LAYOUTS.get(name, _DIRECTORY_PER_SUBJECT)


def detect_layout(sample_ids: Sequence[str]) -> str:
    """Return the name of the layout that matches more than 80% of `sample_ids`, or `folders`."""
    for name, layout in LAYOUTS.items():
        pattern = re.compile(layout.detection_pattern or layout.sample_pattern)
        if sum(bool(pattern.search(sample_id)) for sample_id in sample_ids) > 0.8 * len(sample_ids):
            return name
    return "folders"
