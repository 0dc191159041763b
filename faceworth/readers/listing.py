"""Listing the samples of an input split, whatever its format."""

import threading
from collections.abc import Iterator

import pyarrow as pa

from faceworth.filesystem.directories import split_directory
from faceworth.readers.directory import PublishedBoxes, list_image_files, select_samples
from faceworth.readers.manifest import list_manifest
from faceworth.readers.pair_set import read_pair_set
from faceworth.readers.recordio import list_records
from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.samples import add_sample_keys
from faceworth.readers.webdataset import list_shard
from faceworth.schemas.job import Input, InputSplit, Job, PathRange
from faceworth.schemas.skipped_files import SkippedFiles


def get_path_ranges(split: InputSplit) -> list[PathRange]:
    """Return the parts of `split` that can be listed in parallel, in order. Only a directory has several."""
    return split_directory(split.path) if split.source.kind == "folder" else [PathRange()]


class SampleLister:
    """Lists samples and writes nothing. It reads the reference list and published boxes once. Thread-safe."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reference_list = ReferenceList(job.reference_list_path)
        self._lock = threading.Lock()
        self._boxes: dict[Input, PublishedBoxes] = {}

    def list_samples(
        self, split: InputSplit, path_range: PathRange, skipped: SkippedFiles | None = None
    ) -> Iterator[pa.Table]:
        """Yield tables in SAMPLE_SCHEMA, followed by a manifest's embeddings and pass-through columns.

        The files that become no sample are counted in `skipped`.
        """
        for rows in self._list_rows(split, path_range, skipped or SkippedFiles()):
            if len(rows):
                yield add_sample_keys(rows, split.source, self._job.options, self._reference_list)

    def _list_rows(self, split: InputSplit, path_range: PathRange, skipped: SkippedFiles) -> Iterator[pa.Table]:
        match split.source.kind:
            case "folder" | "zip":
                return self._list_directory(split.source, path_range, skipped)
            case "recordio":
                return list_records(split.path, split.first_record, skipped)
            case "webdataset":
                return list_shard(split.path, split.source, self._job.options, skipped)
            case "pairs":
                return iter([read_pair_set(split.path)[0]])
            case "manifest" | "embeddings":
                return list_manifest(split, self._job, skipped)

    def _list_directory(self, source: Input, path_range: PathRange, skipped: SkippedFiles) -> Iterator[pa.Table]:
        boxes = self._load_boxes(source)
        for images in list_image_files(source, path_range, self._job.output_directory, skipped):
            samples = select_samples(images, source, skipped)
            yield samples.append_column("box", [boxes.find_boxes(samples["sample_id"])])

    def _load_boxes(self, source: Input) -> PublishedBoxes:
        with self._lock:
            if source not in self._boxes:
                self._boxes[source] = PublishedBoxes(source)
            return self._boxes[source]
