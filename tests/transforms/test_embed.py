import shutil
import subprocess
import sys
import threading
from unittest import mock

import apache_beam as beam
import psutil
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from threadpoolctl import threadpool_info

import faceworth
from faceworth import FaceworthError
from faceworth.inference.gpu.device import GpuDevice
from faceworth.storage import partitions
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.transforms import embed_block
from tests.helpers import SyntheticDataset, get_column, read_rows_by_id, wait_until


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


BLAS_THREAD_COUNTS = get_blas_thread_counts()  # At collection, before any test can have changed them


def list_engine_resources():
    """Return the engine's threads and processes that are alive."""
    processes = [child for child in psutil.Process().children() if child.status() != "zombie" and child.nice()]
    return processes + [thread for thread in threading.enumerate() if thread.name.startswith("faceworth")]


def test_own_pipeline_feeds_every_device_across_blocks(tmp_path, monkeypatch, request):
    dataset = SyntheticDataset(tmp_path, subject_count=30, images_per_subject=20)
    (dataset.photos / "000/1.png").write_bytes(b"")
    expected = dataset.label(out=tmp_path / "expected", precision="float32")
    calls = []
    request.getfixturevalue("torch_cpu_as_gpu")
    embed_batches = GpuDevice.embed_batches

    def record_call(device, batches):
        if threading.current_thread().name == "faceworth-device":
            calls.append((device, sum(len(batch.requests.faces) for batch in batches)))
            threading.Event().wait(0.1)  # So that the devices are the bottleneck
        return embed_batches(device, batches)

    monkeypatch.setattr(GpuDevice, "embed_batches", record_call)
    monkeypatch.setattr(partitions, "BLOCK_ROWS", (9, 14))
    options = dataset.options | {"precision": "float32", "report": False}
    with (
        faceworth.open_job(dataset.photos, dataset.output_directory, **options) as job,
        beam.Pipeline(FnApiRunner()) as pipeline,
    ):
        _ = pipeline | faceworth.LabelFaces(job)

    assert len({device for device, _ in calls}) == 2
    assert max(row_count for _, row_count in calls) == 24
    assert faceworth.read_run(dataset.output_directory).comparators["tiny"]["backend"] == "torch"
    for name, row in read_rows_by_id(dataset.output_directory).items():
        assert row == {key: pytest.approx(value, abs=0.5) for key, value in expected[name].items()} | {
            key: row[key] for key in ("label", "band")
        }
    wait_until(lambda: not list_engine_resources(), 10)


def test_runner_threads_share_one_engine_and_release_it(dataset, monkeypatch):
    start_engine = mock.Mock(wraps=embed_block.start_engine)
    monkeypatch.setattr(embed_block, "start_engine", start_engine)
    monkeypatch.setattr(partitions, "BLOCK_ROWS", (3, 6))
    dataset.label(beam_options=["--direct_num_workers=3"])
    assert start_engine.call_count == 1
    assert get_blas_thread_counts() == BLAS_THREAD_COUNTS
    wait_until(lambda: not list_engine_resources(), 10)


def test_failed_run_releases_the_engine(dataset, torch_cpu_as_gpu, monkeypatch):
    def fail_write(*_):
        raise FaceworthError("cannot write")

    monkeypatch.setattr(partitions, "BLOCK_ROWS", (3, 6))
    monkeypatch.setattr(EmbeddingStore, "write_faces", fail_write)
    with pytest.raises(FaceworthError, match="cannot write"):
        dataset.label()
    wait_until(lambda: not list_engine_resources(), 10)


def test_finished_run_keeps_its_device_until_an_image_changes(dataset, request, monkeypatch):
    request.getfixturevalue("torch_cpu_as_gpu")
    expected = get_column(dataset.label(), "serfiq_tiny")
    monkeypatch.undo()
    assert get_column(dataset.label(fusion="min"), "serfiq_tiny") == expected
    assert faceworth.read_run(dataset.output_directory).device == "cuda"
    shutil.copy(dataset.photos / "000/1.png", dataset.photos / "000/9.png")
    dataset.label()
    assert faceworth.read_run(dataset.output_directory).device == "cpu"


def test_cpu_run_and_rerun_import_no_torch_or_telemetry(dataset):
    script = (
        "import sys; from faceworth.cli import main; main(sys.argv[1:]); print(*filter(sys.modules.get, sys.modules))"
    )
    dataset.label()  # Fills the cache of compiled networks
    shutil.rmtree(dataset.output_directory)
    command = [
        sys.executable,
        "-c",
        script,
        *dataset.format_arguments("--no-report", "--device=cpu", "--preprocess=tiny=rgb"),
    ]
    first, second = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))
    assert "openvino" in first and "openvino" not in second
    assert not (first | second) & {"torch", "onnx", "onnxruntime", "openvino_telemetry"}
