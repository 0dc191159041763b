"""Checking the images that skip detection because they are assumed to be aligned crops."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from faceworth.imaging.alignment import ALIGNED_SIDE
from faceworth.imaging.crops import decode_aligned_crop
from faceworth.imaging.decode import EncodedImage, ImageDecodeError
from faceworth.readers.images import is_aligned_by_convention, read_images
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.storage.work_directory import WorkFile, open_work_directory

_SAMPLE_SIZE = 12  # Of each data set: enough for a median, and a second of detection
_MAX_SAMPLED_PARTITIONS = 32
_MIN_SIDE = 32  # Pixels. In a smaller image the detector finds no face.
_MIN_FACE_COUNT = 3  # The median of fewer is no evidence.
_MAX_MISALIGNMENT = 6.0  # Pixels. The median is about 2 for aligned crops, and over 11 for a detector's boxes.


def validate_alignment(job: Job, partitions: Sequence[Partition]) -> list[str]:
    """Check a sample of each data set, and return a note for each that has aligned crops. Raises FaceworthError."""
    if job.options.aligned == "no":
        return []
    uris_by_dataset: dict[str, list[str]] = {}
    for partition in _sample_evenly(partitions, _MAX_SAMPLED_PARTITIONS):
        samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name, ["dataset", "uri", "landmarks"])
        samples = samples.filter(samples["landmarks"].is_null())
        for row in samples.take(pa.array(_sample_evenly(range(len(samples)), _SAMPLE_SIZE), pa.int64())).to_pylist():
            if not job.has_detector or is_aligned_by_convention(row["uri"]):
                uris_by_dataset.setdefault(row["dataset"], []).append(row["uri"])
    notes = []
    for dataset, uris in uris_by_dataset.items():
        images = _read_sizes(_sample_evenly(uris, _SAMPLE_SIZE))
        if job.has_detector:
            images = [(data, size) for data, size in images if size == (ALIGNED_SIDE, ALIGNED_SIDE)]
        if images:
            notes.append(f"{dataset}: its crops are taken as aligned, without detection")
            if job.options.aligned == "auto":
                _validate_crops(job, dataset, images)
    return notes


def has_aligned_size(uris: Sequence[str]) -> bool:
    """Return whether all of the readable images have the size of an aligned crop."""
    return all(size == (ALIGNED_SIDE, ALIGNED_SIDE) for _, size in _read_sizes(uris))


def _sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    return [items[index * len(items) // min(count, len(items))] for index in range(min(count, len(items)))]


def _read_sizes(uris: Sequence[str]) -> list[tuple[bytes, tuple[int, int]]]:
    images = []
    for data in read_images(uris, 1 << 25):
        with suppress(ImageDecodeError):
            images += [(data, EncodedImage(data).size)] if isinstance(data, bytes) else []
    return images


def _validate_crops(job: Job, dataset: str, images: Iterable[tuple[bytes, tuple[int, int]]]) -> None:
    from faceworth.inference.alignment_check import measure_misalignments

    crops = []
    for data, size in images:
        with suppress(ImageDecodeError):
            crops += [decode_aligned_crop(data, None)] if min(size) >= _MIN_SIDE else []
    distances = measure_misalignments(crops) if crops else np.zeros(0)
    if len(distances) < _MIN_FACE_COUNT:
        return
    median = np.median(distances)
    if median > _MAX_MISALIGNMENT:
        remedy = "remove --detector none" if job.options.detector == "none" else "pass --aligned no"
        raise FaceworthError(
            f"the images of {dataset} are not aligned as ArcFace's crops are: their landmarks are {median:.0f} of "
            f"{ALIGNED_SIDE} pixels off. To let the --detector align them, {remedy}; --aligned yes skips this check"
        )
