"""A digest of all that determines the samples of directories. It can be computed with or without a job's listing."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from loky import ProcessPoolExecutor

from faceworth import filesystem
from faceworth.filesystem.directories import split_directory
from faceworth.readers.formats.directory import DirectoryReader
from faceworth.readers.image_trees import select_samples
from faceworth.readers.published_boxes import list_landmark_paths
from faceworth.readers.registry import get_reader_type
from faceworth.schemas.fingerprints import compute_digest, compute_fingerprint
from faceworth.schemas.job import Input, Job, PathRange
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles

_MAX_PROCESS_COUNT = 8  # Each imports Arrow, which takes as long as walking 50,000 files.


def has_only_directories(job: Job) -> bool:
    """Return whether every input of `job` is a directory of images."""
    return all(get_reader_type(source).is_directory for source in job.inputs)


def sum_file_hashes(samples: pa.Table) -> int:
    """Return the sum of a hash of each uri and change_token, which is independent of how the rows are divided."""
    file_versions = pc.binary_join_element_wise(samples["uri"], samples["change_token"], "\0")
    encoded_versions = file_versions.cast(pa.binary()).to_pylist()
    return sum(map(xxhash.xxh3_128_intdigest, encoded_versions))


def compute_directory_digest(job: Job, file_hash_sum: int, skipped: Mapping[str, SkippedFiles]) -> str:
    """Return a digest that changes whenever the samples or the skipped files of `job` do, under the same options."""
    sources_with_notes = []
    landmark_change_tokens = []
    for source in job.inputs:
        sources_with_notes.append((astuple(source), skipped[source.dataset].format_notes()))
        for path in list_landmark_paths(source):
            landmark_change_tokens.append(filesystem.get_change_token(path))
    reference_list_digest = None
    if job.reference_list_path:
        reference_list_digest = compute_digest(filesystem.read_bytes(job.reference_list_path))
    return compute_fingerprint(file_hash_sum, sources_with_notes, landmark_change_tokens, reference_list_digest)


def scan_directories(job: Job, cpu_count: int) -> str:
    """Return the `compute_directory_digest` of local directories as they are now.

    They are walked in processes, because `os.stat` on cached inodes is bound by the GIL.
    """
    tasks = []
    for source in job.inputs:
        for path_range in split_directory(source.path):
            tasks.append((source, path_range))
    file_hash_sum = 0
    skipped: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    process_count = min(cpu_count, len(tasks), _MAX_PROCESS_COUNT)
    with ProcessPoolExecutor(process_count) as executor:
        futures = [executor.submit(_scan_range, source, path_range, job.options) for source, path_range in tasks]
        for (source, _), future in zip(tasks, futures, strict=True):
            range_hash_sum, range_skipped = future.result()
            file_hash_sum += range_hash_sum
            skipped[source.dataset] += range_skipped
    return compute_directory_digest(job, file_hash_sum, skipped)


def _scan_range(source: Input, path_range: PathRange, options: JobOptions) -> tuple[int, SkippedFiles]:
    """Return the `sum_file_hashes` of the samples within `path_range`, and the skipped files."""
    file_hash_sum = 0
    skipped = SkippedFiles()
    for images in DirectoryReader(source, options).list_image_files(path_range, skipped):
        samples = select_samples(images, source, skipped)
        file_hash_sum += sum_file_hashes(samples)
    return file_hash_sum, skipped
