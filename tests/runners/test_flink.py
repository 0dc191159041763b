"""On real Flink. `make test-flink` fetches it and runs these; nothing here skips."""

import re
import shutil
import subprocess

import apache_beam as beam
import psutil
import pytest
from apache_beam.testing.util import assert_that, equal_to

import faceworth
from faceworth.runners import create_runner
from tests.helpers import FACEWORTH, ROOT, format_options, label_embeddings, make_embedding_rows, run_cli, wait_until
from tests.runners.cluster import Cluster

pytestmark = pytest.mark.flink


@pytest.fixture(autouse=True)
def _use_cached_jars(monkeypatch):
    monkeypatch.setenv("FACEWORTH_CACHE", str(ROOT / ".flink/cache"))


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def job(data_directory, real_models, tmp_path_factory):
    """LFW twice, so that there are enough blocks for both TaskManagers to get some."""
    models = real_models | {"comparators": {"arcface": real_models["comparators"]["arcface"]}}
    models |= {"precision": "float32", "preprocess": "arcface=rgb"}  # Otherwise each worker would run both checks.
    inputs, output_directory = [f"{name}={data_directory}/data/lfw" for name in "ab"], tmp_path_factory.mktemp("local")
    faceworth.label(inputs, output_directory, references="*_0001.jpg", report=False, **models)
    return ["label", *inputs, "--references=*_0001.jpg", "--no-report", *format_options(models)], faceworth.read_labels(
        output_directory
    )


def remove_progress(stderr):
    return "".join(line for line in stderr.splitlines() if line.strip() and "images/s" not in line)


def assert_same_labels(output_directory, expected):
    assert faceworth.read_labels(output_directory).to_pylist() == expected.to_pylist()


class TestIntactCluster:
    """These tests share one cluster. Only the first loads models, so their order does not matter."""

    def test_cluster_gives_the_local_labels_and_shows_progress(self, cluster, job, tmp_path):
        result = run_cli(*job[0], "--out", tmp_path, "--runner=flink", "--", *cluster.beam_options)
        assert result.returncode == 0, result.stderr
        assert any(0 < int(count) < 2400 for count in re.findall(r"Embedding.* (\d+)/2400", result.stderr))
        assert_same_labels(tmp_path, job[1])
        logs = [cluster.read_log(f"workers{index}") for index in (0, 1)]
        embedded_counts = [sum(map(int, re.findall(r"stored block \w+ of (\d+) images", log))) for log in logs]
        assert min(embedded_counts) > 0
        assert sum(embedded_counts) == len(job[1])
        for log in logs:
            assert sorted(re.findall(r"loaded (\w+) on", log)) == ["_faces", "arcface"]
        wait_until(lambda: all("released the models" in cluster.read_log(f"workers{index}") for index in (0, 1)))

    def test_worker_error_is_one_line(self, cluster, dataset):
        dataset.options["references"] = "*.jpg"
        result = run_cli(*dataset.format_arguments("--runner=flink", "--", *cluster.beam_options))
        assert result.returncode == 1
        assert re.fullmatch(r"faceworth: error: no references.*000/0.png[^\[]*", remove_progress(result.stderr))


def test_embedded_cluster_gives_the_local_labels(data_directory, real_models, tmp_path):
    for directory in sorted((data_directory / "data/lfw").glob("*/"))[:12]:
        shutil.copytree(directory, tmp_path / "lfw" / directory.name)
    result = run_cli(
        "label", tmp_path / "lfw", "--out", tmp_path / "out", "--runner=flink", *format_options(real_models)
    )
    assert (result.returncode, remove_progress(result.stderr)) == (0, "")
    assert (tmp_path / "out/report.html").exists()
    faceworth.label(tmp_path / "lfw", tmp_path / "local", report=False, **real_models)
    assert_same_labels(tmp_path / "out", faceworth.read_labels(tmp_path / "local"))


def test_lost_taskmanager_loses_no_row(cluster, job, tmp_path):
    arguments = [*job[0], "--out", tmp_path, "--runner=flink", "--", *cluster.beam_options]
    process = subprocess.Popen([*FACEWORTH, *arguments], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(tmp_path.glob("embeddings/arcface-*/*.parquet"))) > 1)
    connections = [item for child in psutil.Process(process.pid).children() for item in child.net_connections()]
    listened_addresses = {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in listened_addresses} == {"127.0.0.1"}
    for name in ("taskmanager1", "workers1"):
        cluster.processes[name].kill()
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("embeddings/arcface-*/*.parquet")}
    errors = process.communicate(timeout=240)[1]
    if process.returncode:
        assert "rerun" in errors
        cluster.wait_for_slots(1)
        assert run_cli(*arguments).returncode == 0
    assert_same_labels(tmp_path, job[1])
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert len(modification_times) < len(list(tmp_path.glob("embeddings/arcface-*/*.parquet")))


def test_pcollection_in_and_rows_out(tmp_path):
    samples = make_embedding_rows()
    expected = label_embeddings(samples, tmp_path, "expected")
    runner, options = create_runner("flink", []), {"dataset": "set", "comparators": ["a", "b"], "report": False}
    with faceworth.open_job(None, tmp_path / "out", runner="flink", **options) as job:
        runner.validate_options(job.options)
        with runner.create_pipeline(job) as pipeline:
            rows = pipeline | beam.Create(samples) | faceworth.LabelFaces(job) | faceworth.ReadLabels(as_rows=True)
            # The shuffle encodes the rows with their schema.
            actual = rows | "Shuffle" >> beam.Reshuffle() | beam.Map(lambda row: (row.sample_id, row.utility_a))
            assert_that(actual, equal_to([(sample_id, row["utility_a"]) for sample_id, row in expected.items()]))
            runner.run_pipeline(pipeline)
