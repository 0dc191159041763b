"""Listing the samples of an input split, whatever its format."""

from collections.abc import Iterator

import pyarrow as pa

from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.registry import create_reader, get_reader_type
from faceworth.readers.samples import add_sample_keys
from faceworth.schemas.job import InputSplit, Job, PathRange
from faceworth.schemas.skipped_files import SkippedFiles


def get_path_ranges(split: InputSplit) -> list[PathRange]:
    """Return the parts of `split` that can be listed in parallel, in order."""
    return get_reader_type(split.source).list_path_ranges(split)


class SampleLister:
    """Lists samples and writes nothing. It reads the reference list once, and is thread-safe."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reference_list = ReferenceList(job.reference_list_path)
        self._readers = {source: create_reader(source, job.options) for source in job.inputs}

    def list_samples(
        self, split: InputSplit, path_range: PathRange, skipped: SkippedFiles | None = None
    ) -> Iterator[pa.Table]:
        """Yield tables in SAMPLE_SCHEMA, followed by a manifest's embeddings and pass-through columns.

        The files that become no sample are counted in `skipped`.
        """
        if skipped is None:
            skipped = SkippedFiles()
        reader = self._readers[split.source]
        for rows in reader.list_rows(self._job, split, path_range, skipped):
            if len(rows) > 0:
                yield add_sample_keys(rows, split.source, self._job.options, self._reference_list)
