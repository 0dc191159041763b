"""Synthetic inputs and utilities that the tests share."""

import io
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faceworth
from benchmarks.synthetic import write_crops, write_network
from faceworth.commands.job import create_job
from faceworth.commands.keywords import parse_options
from faceworth.commands.label import plan_job
from faceworth.readers.inputs import split_inputs
from faceworth.readers.listing import SampleLister
from faceworth.schemas.job import PathRange
from faceworth.storage.run_reader import RunReader

ROOT = Path(__file__).parent.parent
FACEWORTH = [sys.executable, "-m", "faceworth"]


class SyntheticDataset:
    """Random patterns as faces and a random projection as the comparator `tiny`. A run takes about a second."""

    def __init__(self, directory, subject_count=6, images_per_subject=5):
        self.directory = directory
        self.output_directory = directory / "out"
        self.photos = write_crops(directory / "photos", subject_count, images_per_subject)
        self.network = write_network(directory / "tiny.onnx")
        self.options = {"detector": "none", "comparators": {"tiny": self.network}, "references": "*/0.png"}

    def label(self, inputs=None, out=None, **options):
        output_directory = out or self.output_directory
        faceworth.label(inputs or self.photos, output_directory, **{"report": False, **self.options, **options})
        return read_rows_by_id(output_directory)

    def plan(self, inputs=None, out=None, **options):
        """Validate as --dry-run does, which builds no graph."""
        options = {"report": False, **self.options, **options}
        return plan_job(parse_options(inputs or self.photos, out or self.output_directory, options), ())

    def list_samples(self, inputs=None, out=None, **options):
        job = create_job(parse_options(inputs or self.photos, out or self.output_directory, self.options | options))
        tables = (table for split in split_inputs(job) for table in SampleLister(job).list_samples(split, PathRange()))
        return {row["sample_id"]: row for table in tables for row in table.to_pylist()}

    def format_arguments(self, *extra_arguments, out=None):
        arguments = ["label", self.photos, "--out", out or self.output_directory, *format_options(self.options)]
        return list(map(str, [*arguments, *extra_arguments]))


def format_options(options):
    comparators = [f"--comparator={name}={file}" for name, file in options["comparators"].items()]
    return [*comparators, *(f"--{name}={value}" for name, value in options.items() if name != "comparators")]


def read_rows_by_id(output_directory):
    return {row["sample_id"]: row for row in faceworth.read_labels(output_directory).to_pylist()}


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_column(rows_by_id, name):
    return {sample_id: row[name] for sample_id, row in rows_by_id.items()}


def make_embedding_rows(seed=0, subject_count=12, images_per_subject=8, reference_count=1, dimensions=(24, 16)):
    """Return the rows of a manifest of embeddings, with the comparators a and b."""
    random = np.random.default_rng(seed)
    rows = []
    for subject in range(subject_count):
        centres = [random.normal(0.2, 1, dimension) for dimension in dimensions]
        for index in range(images_per_subject):
            noise = 0.3 if index < reference_count else random.uniform(0.3, 1.5)
            vectors = (random.uniform(0.1, 9) * random.normal(centre, noise) for centre in centres)
            rows.append(
                {
                    "sample_id": f"{subject:03d}/{index}",
                    "subject": f"{subject:03d}",
                    "role": "reference" if index < reference_count else "probe",
                    **{f"embedding_{name}": vector.tolist() for name, vector in zip("ab", vectors, strict=False)},
                }
            )
    return rows


def write_parquet(rows, path):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def label_embeddings(rows, directory, out="out", **options):
    faceworth.label(write_parquet(rows, directory / "set.parquet"), directory / out, **{"report": False, **options})
    return read_rows_by_id(directory / out)


def read_embedding_rows(output_directory):
    """Return a finished run as the rows of a manifest of embeddings."""
    reader = RunReader.open(output_directory, "a test")
    columns = ["sample_id", "subject"]
    if reader.run.has_labels:
        columns.append("role")
    table = faceworth.read_labels(output_directory, columns=columns)
    for name in reader.run.comparators:
        table = table.append_column(f"embedding_{name}", [list(reader.read_embeddings(name, np.arange(len(table))))])
    return table.to_pylist()


def encode_image(image, format_name="PNG", **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def compute_cosine(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True)) / math.hypot(*left) / math.hypot(*right)


def run_cli(*arguments, **kwargs):
    return subprocess.run([*FACEWORTH, *map(str, arguments)], capture_output=True, text=True, timeout=500, **kwargs)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.02)


def require_resource(resource, reason):
    """Skip the test if `resource` is missing, or fail it in CI."""
    if resource:
        return resource
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def install_package(directory, through_git=False):
    """Return a Python command and an environment in which faceworth is the built package, not this checkout."""
    source = directory / "source"
    shutil.copytree(ROOT / "faceworth", source / "faceworth", ignore=shutil.ignore_patterns("__pycache__", "t1.jpg"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    if through_git:
        commit = ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]
        for arguments in (["init"], ["add", "."], commit):
            subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--target", directory / "site", f"git+{source.as_uri()}" if through_git else source], check=True
    )
    shutil.rmtree(source)
    # -S omits the .pth file of an editable install, and -P the working directory.
    return [sys.executable, "-S", "-P"], {"PYTHONPATH": f"{directory}/site:{sysconfig.get_path('purelib')}"}
