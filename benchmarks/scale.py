"""Labelling synthetic embeddings at the sizes of the large data sets. Needs 30 GB in the temporary directory."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import FACEWORTH, measure_min_seconds, run_cases, run_process
from benchmarks.synthetic import write_crops, write_network

DIMENSION = 512
COMPARATOR_NAMES = ("arcface", "facenet")


def write_manifest(path: Path, subjects: np.ndarray) -> Path:
    """Each subject's first row is its reference. Probes lie around their subject's centre, some near, some far."""
    random, writer = np.random.default_rng(0), None
    centres = {name: random.standard_normal((subjects.max() + 1, DIMENSION), np.float32) for name in COMPARATOR_NAMES}
    is_reference = np.diff(subjects, prepend=-1) > 0
    for start in range(0, len(subjects), 16384):
        batch = slice(start, start + 16384)
        shape = len(subjects[batch]), DIMENSION
        noise = np.where(is_reference[batch], 0.4, random.uniform(0.4, 2, shape[0])).astype(np.float32)
        columns = {"subject": subjects[batch].astype(str), "role": np.where(is_reference[batch], "reference", "probe")}
        for name in COMPARATOR_NAMES:
            values = centres[name][subjects[batch]] + noise[:, None] * random.standard_normal(shape, np.float32)
            columns[f"embedding_{name}"] = pa.FixedSizeListArray.from_arrays(values.ravel(), DIMENSION)
        table = pa.table(columns)
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False, compression="none")
        writer.write_table(table)
    writer.close()
    return path


def measure_label(directory: Path, title: str, subjects: np.ndarray, *options: str) -> None:
    manifest = write_manifest(directory / "embeddings.parquet", subjects)
    os.sync()
    process = run_process(*FACEWORTH, "label", manifest, "--out", directory / "out", *options)
    print(f"{title}: {process}", flush=True)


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
    "glint": lambda directory: measure_label(
        directory, "720,000 probes, 360,000 references", assign_subjects(720_000, 360_000)
    ),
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
