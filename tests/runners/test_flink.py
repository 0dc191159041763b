"""On real Flink. `make test-flink` fetches it and runs these; nothing here skips."""

import csv
import re
import shutil
import subprocess
from statistics import fmean

import apache_beam as beam
import numpy as np
import onnxruntime
import psutil
import pytest
from apache_beam.testing.util import assert_that, equal_to
from scipy.stats import spearmanr

import faceworth
from faceworth.runners import create_runner
from tests.helpers import (
    FACEWORTH,
    ROOT,
    SyntheticDataset,
    format_options,
    label_embeddings,
    make_embedding_rows,
    read_files,
    read_rows_by_id,
    run_cli,
    wait_until,
)
from tests.runners.cluster import Cluster

pytestmark = pytest.mark.flink
WORKER_POOLS = ("workers0", "workers1")


@pytest.fixture(autouse=True)
def _use_cached_jars(monkeypatch):
    monkeypatch.setenv("FACEWORTH_CACHE", str(ROOT / ".flink/cache"))


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


def remove_progress(stderr):
    return "".join(line for line in stderr.splitlines() if line.strip() and "images/s" not in line)


def assert_same_labels(output_directory, expected_directory):
    assert read_rows_by_id(output_directory) == read_rows_by_id(expected_directory)


def count_stored_images(log):
    block_sizes = re.findall(r"stored block \w+ of (\d+) images", log)
    return sum(int(size) for size in block_sizes)


def get_shard_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("embeddings/tiny-*/*.parquet")}


def list_listened_addresses(process_id):
    addresses = set()
    for child in psutil.Process(process_id).children():
        for connection in child.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
    return addresses


def predict_qualities(model_path, crops):
    return onnxruntime.InferenceSession(model_path).run(["quality"], {"crops": crops})[0]


class TestCluster:
    """These tests share one cluster, in this order: the first needs empty logs, and the last kills a TaskManager."""

    def test_default_options_give_the_stock_libraries_utilities(self, cluster, data_directory, real_models, tmp_path):
        arguments = ["label", data_directory / "data/lfw", "--references=*_0001.jpg", *format_options(real_models)]
        result = run_cli(*arguments, "--no-report", "--out", tmp_path, "--runner=flink", "--", *cluster.beam_options)
        assert result.returncode == 0, result.stderr
        assert any(0 < int(count) < 1200 for count in re.findall(r"Embedding.* (\d+)/1200", result.stderr))
        labels = read_rows_by_id(tmp_path)
        stock_rows = list(csv.DictReader((data_directory / "expected/lfw.csv").read_text().splitlines()))
        for column in ("utility_arcface", "utility_facenet"):
            actual = [labels[row["sample_id"]][column] for row in stock_rows]
            expected = [float(row[column]) for row in stock_rows]
            assert spearmanr(actual, expected).statistic >= 0.95
            assert fmean(actual) == pytest.approx(fmean(expected), rel=0.03)
        assert faceworth.read_run(tmp_path).comparators["facenet"]["precision"] == "int8"
        assert list(cluster.worker_cache.glob("compiled/convention-check-*"))

        assert sum(count_stored_images(cluster.read_log(name)) for name in WORKER_POOLS) == 1200
        busy_pools = [name for name in WORKER_POOLS if count_stored_images(cluster.read_log(name))]
        for name in busy_pools:
            assert sorted(re.findall(r"loaded (\w+) on", cluster.read_log(name))) == ["_faces", "arcface", "facenet"]
        wait_until(lambda: all("released the models" in cluster.read_log(name) for name in busy_pools))

    def test_worker_error_is_one_line(self, cluster, dataset):
        dataset.options["references"] = "*.jpg"
        result = run_cli(*dataset.format_arguments("--runner=flink", "--", *cluster.beam_options))
        assert result.returncode == 1
        assert re.fullmatch(r"faceworth: error: no references.*000/0.png[^\[]*", remove_progress(result.stderr))

    def test_train_gives_the_local_model(self, cluster, dataset):
        dataset.label()
        cluster_model = dataset.directory / "cluster.onnx"
        local_model = dataset.directory / "local.onnx"
        faceworth.train(dataset.output_directory, cluster_model, runner="flink", beam_options=cluster.beam_options)
        faceworth.train(dataset.output_directory, local_model)
        crops = np.stack([crop.numpy() for crop, _ in faceworth.FaceDataset(dataset.output_directory)])
        assert predict_qualities(cluster_model, crops) == pytest.approx(predict_qualities(local_model, crops), abs=0.01)
        assert not list(dataset.output_directory.glob("embeddings/train-*"))

    def test_lost_taskmanager_loses_no_row(self, cluster, tmp_path):
        dataset = SyntheticDataset(tmp_path, 100, 60)  # About 25 blocks, so that each TaskManager gets several
        dataset.options["precision"] = "float32"
        arguments = dataset.format_arguments("--no-report", "--runner=flink", "--", *cluster.beam_options)
        earlier_count = count_stored_images(cluster.read_log("workers1"))
        with subprocess.Popen([*FACEWORTH, *arguments], stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: count_stored_images(cluster.read_log("workers1")) > earlier_count)
            for name in ("workers1", "taskmanager1"):
                cluster.processes[name].kill()
            assert list_listened_addresses(process.pid) == {"127.0.0.1"}
            earlier_shard_times = get_shard_times(dataset.output_directory)
            errors = process.communicate(timeout=240)[1]
        if process.returncode:  # Unless Flink has recovered the job
            assert "rerun" in errors
            cluster.wait_for_slots(1)
            assert run_cli(*arguments).returncode == 0
        assert earlier_shard_times.items() < get_shard_times(dataset.output_directory).items()
        dataset.label(out=tmp_path / "local")
        assert_same_labels(dataset.output_directory, tmp_path / "local")


def test_embedded_cluster_gives_the_local_labels(data_directory, real_models, tmp_path):
    for directory in sorted((data_directory / "data/lfw").glob("*/"))[:12]:
        shutil.copytree(directory, tmp_path / "lfw" / directory.name)
    models = real_models | {"comparators": {"arcface": real_models["comparators"]["arcface"]}}
    result = run_cli("label", tmp_path / "lfw", "--out", tmp_path / "out", "--runner=flink", *format_options(models))
    assert remove_progress(result.stderr) == ""
    assert result.returncode == 0
    assert (tmp_path / "out/report.html").exists()
    faceworth.label(tmp_path / "lfw", tmp_path / "local", report=False, **models)
    assert_same_labels(tmp_path / "out", tmp_path / "local")

    row_count = faceworth.export(tmp_path / "out", "imagefolder", tmp_path / "flink export", runner="flink")
    assert row_count == faceworth.export(tmp_path / "out", "imagefolder", tmp_path / "local export") > 0
    assert read_files(tmp_path / "flink export") == read_files(tmp_path / "local export")


def test_pcollection_in_and_rows_out(tmp_path):
    samples = make_embedding_rows()
    expected = label_embeddings(samples, tmp_path, "expected")
    runner = create_runner("flink", [])
    options = {"dataset": "set", "comparators": ["a", "b"], "report": False}
    with (
        faceworth.open_job(None, tmp_path / "out", runner="flink", **options) as job,
        runner.create_pipeline(job.id) as pipeline,
    ):
        rows = pipeline | beam.Create(samples) | faceworth.LabelFaces(job) | faceworth.ReadLabels(as_rows=True)
        # The shuffle encodes the rows with their schema.
        actual = rows | "Shuffle" >> beam.Reshuffle() | beam.Map(lambda row: (row.sample_id, row.utility_a))
        assert_that(actual, equal_to([(sample_id, row["utility_a"]) for sample_id, row in expected.items()]))
        runner.run_pipeline(pipeline)
