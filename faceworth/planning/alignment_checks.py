"""Checking the images that skip detection because they are assumed to be aligned crops."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.imaging.crops import decode_aligned_crop
from faceworth.imaging.decode import EncodedImage, ImageDecodeError
from faceworth.readers.images import is_aligned_by_convention, read_images
from faceworth.readers.registry import create_reader
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.storage.work_directory import WorkFile, open_work_directory

_ALIGNED_SIZE = (ALIGNED_SIDE, ALIGNED_SIDE)
_SAMPLE_SIZE = 12  # Of each data set: enough for a median, and a second of detection
_MAX_SAMPLED_PARTITIONS = 32  # Each is one read, so this bounds the time for a large input.
_MAX_IMAGE_BYTES = 32 << 20  # A larger file is not a crop, and is not read.
_MIN_SIDE = 32  # Pixels. In a smaller image the detector finds no face.
_MIN_FACE_COUNT = 3  # The median of fewer is no evidence.
_MAX_MISALIGNMENT = 6.0  # Pixels. The median is about 2 for aligned crops, and over 11 for a detector's boxes.


class _SampledImage(NamedTuple):
    data: bytes
    size: tuple[int, int]


def has_only_crops(job: Job) -> bool:
    """Return whether every input consists of aligned crops by its format, so that `job` needs no detector."""
    if job.options.aligned == "no":
        return False
    for source in job.inputs:
        reader = create_reader(source, job.options)
        if not reader.stores_crops:
            return False
        images = _read_valid_images(reader.sample_crop_uris())
        if any(image.size != _ALIGNED_SIZE for image in images):
            return False
    return True


def validate_alignment(job: Job, partitions: Sequence[Partition]) -> list[str]:
    """Check a sample of each data set, and return a note for each that has aligned crops. Raises FaceworthError."""
    if job.options.aligned == "no":
        return []
    notes = []
    for dataset, uris in _sample_possible_crops(job, partitions).items():
        images = _read_valid_images(_sample_evenly(uris, _SAMPLE_SIZE))
        if job.has_detector:  # It processes the images of any other size.
            images = [image for image in images if image.size == _ALIGNED_SIZE]
        if not images:
            continue
        notes.append(f"{dataset}: its crops are taken as aligned, without detection")
        if job.options.aligned == "auto":
            _validate_crops(job, dataset, images)
    return notes


def _sample_possible_crops(job: Job, partitions: Sequence[Partition]) -> dict[str, list[str]]:
    """Return, by data set, the URIs of some images that have no given landmarks and may skip detection."""
    work_directory = open_work_directory(job)
    uris_by_dataset = defaultdict(list)
    for partition in _sample_evenly(partitions, _MAX_SAMPLED_PARTITIONS):
        samples = work_directory.read_table(WorkFile.SAMPLES, partition.name, ["dataset", "uri", "landmarks"])
        samples = samples.filter(samples["landmarks"].is_null())
        row_indices = _sample_evenly(range(len(samples)), _SAMPLE_SIZE)
        for row in samples.take(pa.array(row_indices, pa.int64())).to_pylist():
            if not job.has_detector or is_aligned_by_convention(row["uri"]):
                uris_by_dataset[row["dataset"]].append(row["uri"])
    return uris_by_dataset


def _sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced items, beginning with the first."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_valid_images(uris: Sequence[str]) -> list[_SampledImage]:
    """Return the images that can be read and have a valid header."""
    images = []
    for data in read_images(uris, _MAX_IMAGE_BYTES):
        if not isinstance(data, bytes):
            continue
        try:
            images.append(_SampledImage(data, EncodedImage(data).size))
        except ImageDecodeError:
            continue
    return images


def _decode_crops(images: Iterable[_SampledImage]) -> list[np.ndarray]:
    """Return the pixels of the images that are large enough for the detector and can be decoded."""
    crops = []
    for image in images:
        if min(image.size) < _MIN_SIDE:
            continue
        try:
            crops.append(decode_aligned_crop(image.data, None))
        except ImageDecodeError:
            continue
    return crops


def _validate_crops(job: Job, dataset: str, images: Iterable[_SampledImage]) -> None:
    """Raise FaceworthError if the detected landmarks of `images` are typically far from the alignment template."""
    from faceworth.inference.alignment_check import measure_misalignments

    crops = _decode_crops(images)
    if not crops:
        return
    distances = measure_misalignments(crops)
    if len(distances) < _MIN_FACE_COUNT:
        return
    median = np.median(distances)
    if median > _MAX_MISALIGNMENT:
        remedy = "remove --detector none" if job.options.detector == "none" else "pass --aligned no"
        raise FaceworthError(
            f"the images of {dataset} are not aligned as ArcFace's crops are: their landmarks are {median:.0f} of "
            f"{ALIGNED_SIDE} pixels from the template. To let the --detector align them, {remedy}; "
            "--aligned yes skips this check"
        )
