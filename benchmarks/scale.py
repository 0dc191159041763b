"""Labelling synthetic embeddings at the sizes of the large data sets. Needs 40 GB in the temporary directory."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import FACEWORTH, measure_min_seconds, run_cases, run_process
from benchmarks.synthetic import write_crops, write_network

DIMENSION = 512
BATCH_ROWS = 16384
COMPARATOR_NAMES = ("arcface", "facenet")


def write_manifest(path: Path, subjects: np.ndarray, reference_count: int, dtype: type) -> Path:
    """Write each subject's references and then its probes, which lie around its centre, some near and some far."""
    random = np.random.default_rng(0)
    is_reference = np.arange(len(subjects)) - np.searchsorted(subjects, subjects) < reference_count
    vector_type = pa.list_(pa.from_numpy_dtype(dtype), DIMENSION)
    vector_fields = {f"embedding_{name}": vector_type for name in COMPARATOR_NAMES}
    schema = pa.schema({"subject": pa.string(), "role": pa.string(), **vector_fields})
    last_centres = {}
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none", write_statistics=False) as writer:
        for start in range(0, len(subjects), BATCH_ROWS):
            batch = slice(start, start + BATCH_ROWS)
            indices = subjects[batch] - subjects[start]
            noise = np.where(is_reference[batch], 0.4, random.uniform(0.4, 2, len(indices))).astype(np.float32)
            columns = [subjects[batch].astype(str), np.where(is_reference[batch], "reference", "probe")]
            for name in COMPARATOR_NAMES:
                centres = random.standard_normal((indices[-1] + 1, DIMENSION), np.float32)
                if start and subjects[start] == subjects[start - 1]:
                    centres[0] = last_centres[name]
                last_centres[name] = centres[-1]
                values = centres[indices] + noise[:, None] * random.standard_normal(
                    (len(indices), DIMENSION), np.float32
                )
                columns.append(pa.FixedSizeListArray.from_arrays(values.astype(dtype).ravel(), DIMENSION))
            writer.write_table(pa.table(columns, schema=schema))
    return path


def measure_label(
    directory: Path, title: str, subjects: np.ndarray, *options: str, reference_count: int = 1, dtype: type = np.float32
) -> None:
    manifest = write_manifest(directory / "embeddings.parquet", subjects, reference_count, dtype)
    os.sync()
    start_times = os.times()
    process = run_process(*FACEWORTH, "label", manifest, "--out", directory / "out", *options)
    times = os.times()
    cpu_seconds = times.children_user + times.children_system - start_times.children_user - start_times.children_system
    print(f"{title}: {process}, {cpu_seconds:.0f} CPU seconds", flush=True)


def measure_subjects(directory: Path, subject_count: int, dtype: type = np.float32) -> None:
    """Three references and one probe for each subject, and then a batch of 1,000 of them with `--calibration`."""
    subjects = np.arange(subject_count).repeat(4)
    measure_label(directory, f"{subject_count:,} subjects", subjects, reference_count=3, dtype=dtype)
    batch = next(pq.ParquetFile(directory / "embeddings.parquet").iter_batches(4000))
    pq.write_table(pa.table(batch), directory / "embeddings.parquet")
    arguments = ["--out", directory / "batch", "--calibration", directory / "out", "--no-report"]
    print(
        f"  --calibration: {run_process(*FACEWORTH, 'label', directory / 'embeddings.parquet', *arguments)}", flush=True
    )


def assign_subjects(probe_count: int, subject_count: int) -> np.ndarray:
    return np.arange(probe_count + subject_count) * subject_count // (probe_count + subject_count)


def measure_against_product(directory: Path, probe_count: int) -> None:
    measure_label(directory, f"{probe_count:,} probes, 9,131 references", assign_subjects(probe_count, 9131))
    left, right = (np.random.default_rng(0).random((rows, DIMENSION), np.float32) for rows in (2048, 9131))
    scores = np.empty((len(left), len(right)), np.float32)
    batch_seconds = measure_min_seconds(lambda: np.matmul(left, right.T, out=scores))
    product_seconds = len(COMPARATOR_NAMES) * probe_count / len(left) * batch_seconds
    print(f"  the float32 product of all scores alone would take {product_seconds:.0f} s")
    print(f"  evaluate: {run_process(*FACEWORTH, 'evaluate', directory / 'out')}")
    export = run_process(*FACEWORTH, "export", directory / "out", "--format", "csv", "--out", directory / "x.csv")
    print(f"  export as CSV: {export}")
    reader = "import sys, faceworth; faceworth.read_labels(sys.argv[1])"
    print(f"  read_labels: {run_process(sys.executable, '-c', reader, directory / 'out')}", flush=True)


def measure_written_scores(directory: Path) -> None:
    measure_label(
        directory, "10,000 probes, 9,131 references, --write-scores", assign_subjects(10_000, 9131), "--write-scores"
    )
    size = sum(file.stat().st_size for file in (directory / "out/scores").iterdir())
    dry_run = run_process(
        *FACEWORTH, "label", directory / "embeddings.parquet", "--out", directory / "dry", "--write-scores", "--dry-run"
    )
    print(f"  {size / 1e6:,.0f} MB.", *(line for line in dry_run.output.splitlines() if "Size of scores" in line))


def measure_million_files(directory: Path) -> None:
    """Tiny aligned crops and a tiny network, so that all but the inference is at full size."""
    crops = write_crops(directory / "crops", subject_count=10_000, images_per_subject=100)
    network = write_network(directory / "tiny.onnx")
    command = [*FACEWORTH, "label", crops, "--out", directory / "out", "--references", "*/0.png", "--detector", "none"]
    command += ["--comparator", f"tiny={network}", "--serfiq", "expected"]
    for title, arguments in (("--dry-run", ["--dry-run"]), ("first run", []), ("rerun with nothing to do", [])):
        print(f"1,000,000 files, {title}: {run_process(*command, *arguments)}", flush=True)


CASES = {
    "tenth": lambda directory: measure_against_product(directory, 330_000),
    "vggface2": lambda directory: measure_against_product(directory, 3_300_000),
    "subjects-15k": lambda directory: measure_subjects(directory, 15_000),
    "subjects-150k": lambda directory: measure_subjects(directory, 150_000),
    "subjects-1m": lambda directory: measure_subjects(directory, 1_000_000, np.float16),  # Saves 8 GB of input
    "skewed": lambda directory: measure_label(
        directory,
        "one subject with 100,000 images, and 1,000 others",
        np.append(assign_subjects(10_000, 1000), [1000] * 100_000),
    ),
    "scores": measure_written_scores,
    "files": measure_million_files,
}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
