"""A digest of all that determines the samples of directories, which can also be computed without listing them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from loky import ProcessPoolExecutor

from faceworth import filesystem
from faceworth.filesystem.directories import split_directory
from faceworth.readers.directory import list_image_files, list_landmark_paths, select_samples
from faceworth.schemas.fingerprints import compute_digest, compute_fingerprint
from faceworth.schemas.job import Input, Job, PathRange
from faceworth.schemas.skipped_files import SkippedFiles

_MAX_PROCESSES = 8  # Each imports Arrow, which takes as long as walking 50,000 files.


def has_only_directories(job: Job) -> bool:
    """Return whether every input of `job` is a directory of images."""
    return all(source.kind == "folder" for source in job.inputs)


def sum_file_hashes(samples: pa.Table) -> int:
    """Return the sum of a hash of each uri and change_token, which is independent of how the rows are divided."""
    files = pc.binary_join_element_wise(samples["uri"], samples["change_token"], "\0")
    return sum(map(xxhash.xxh3_128_intdigest, files.cast(pa.binary()).to_pylist()))


def compute_directory_digest(job: Job, file_hash_sum: int, skipped: Mapping[str, SkippedFiles]) -> str:
    """Return a digest that changes whenever the samples or skipped files of `job` can have, under the same options."""
    return compute_fingerprint(
        file_hash_sum,
        [(astuple(source), skipped[source.dataset].format_notes()) for source in job.inputs],
        [filesystem.get_change_token(path) for source in job.inputs for path in list_landmark_paths(source)],
        job.reference_list_path and compute_digest(filesystem.read_bytes(job.reference_list_path)),
    )


def scan_directories(job: Job, cpu_count: int) -> str:
    """Return the `compute_directory_digest` of local directories as they are now.

    They are walked in processes, because `os.stat` on cached inodes is bound by the GIL.
    """
    tasks = [(source, path_range) for source in job.inputs for path_range in split_directory(source.path)]
    file_hash_sum = 0
    skipped: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    with ProcessPoolExecutor(min(cpu_count, len(tasks), _MAX_PROCESSES)) as executor:
        futures = [executor.submit(_scan_range, *task, job.output_directory) for task in tasks]
        for (source, _), future in zip(tasks, futures, strict=True):
            range_hash_sum, range_skipped = future.result()
            file_hash_sum += range_hash_sum
            skipped[source.dataset] += range_skipped
    return compute_directory_digest(job, file_hash_sum, skipped)


def _scan_range(source: Input, path_range: PathRange, output_directory: str) -> tuple[int, SkippedFiles]:
    skipped = SkippedFiles()
    tables = list_image_files(source, path_range, output_directory, skipped)
    return sum(sum_file_hashes(select_samples(images, source, skipped)) for images in tables), skipped
