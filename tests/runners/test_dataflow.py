"""The submission, against a fake of the service on loopback."""

import json
import subprocess
import sys
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec.config
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2

import faceworth
from benchmarks.synthetic import write_crops
from faceworth.cli import main
from faceworth.runners.dataflow import DataflowRunner
from faceworth.runners.dataflow_storage import WorkerStorage
from faceworth.schemas.hardware import Hardware

JOB = {"id": "2027-01-04_1", "projectId": "p", "location": "europe-west4", "name": "n"}


@pytest.fixture
def service(monkeypatch):
    """Each request for messages calls `on_poll`, which may change the job's `state`."""

    class FakeDataflow(BaseHTTPRequestHandler):
        submitted = []
        state = "JOB_STATE_FAILED"
        messages = []
        on_poll = staticmethod(lambda: None)

        def do_POST(self):
            self.submitted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_json(JOB | {"currentState": "JOB_STATE_RUNNING"})

        def do_GET(self):
            if "/messages" in self.path:
                self.on_poll()
                self.send_json({"jobMessages": self.messages})
            else:
                self.send_json(JOB | {"currentState": self.state})

        def send_json(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    fast_clock = SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(seconds / 100))
    monkeypatch.setattr("apache_beam.runners.dataflow.dataflow_runner.time", fast_clock)
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeDataflow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        FakeDataflow.endpoint = f"http://localhost:{server.server_port}"
        yield FakeDataflow
        server.shutdown()


def create_cloud_options(dataset, service):
    for name in ("temp", "staging"):
        (dataset.directory / name).mkdir(exist_ok=True)
    cloud = ["--project=p", "--region=europe-west4", f"--temp_location={dataset.directory}/temp", "--no_auth"]
    cloud += [f"--staging_location={dataset.directory}/staging", f"--dataflow_endpoint={service.endpoint}"]
    return cloud


def submit_job(dataset, service, options=(), beam_options=()):
    cloud = create_cloud_options(dataset, service)
    return main(dataset.format_arguments("--runner=dataflow", *options, "--", *cloud, *beam_options))


def test_training_is_submitted_with_a_gpu_for_its_two_passes_and_leaves_no_files(dataset, service, capsys, monkeypatch):
    graphs = []
    run_pipeline = DataflowRunner.run_pipeline

    def record_graph(runner, pipeline):
        graphs.append(pipeline.to_runner_api())
        return run_pipeline(runner, pipeline)

    dataset.label()
    paths = set(dataset.output_directory.rglob("*"))
    model = dataset.directory / "model.onnx"
    arguments = ["train", str(dataset.output_directory), f"--out={model}", "--runner=dataflow", "--gpu=nvidia-l4"]
    arguments += ["--", "--sdk_container_image=example/image", *create_cloud_options(dataset, service)]
    monkeypatch.setattr(DataflowRunner, "run_pipeline", record_graph)

    assert main([*arguments, "--dry_run=True"]) == 0
    assert "submitted nothing" in capsys.readouterr().out
    components = graphs[0].components
    gpu_steps = set()
    for transform in components.transforms.values():
        hints = components.environments[transform.environment_id].resource_hints
        if "beam:resources:accelerator:v1" in hints:
            gpu_steps.add(transform.unique_name.rpartition("/")[2])
    assert gpu_steps == {"SumRows", "ScoreRows"}

    service.state = "JOB_STATE_DONE"  # The fake runs no step.
    assert main(arguments) == 1
    assert "ended without a result" in capsys.readouterr().err
    assert service.submitted[0]["name"].startswith("faceworth-train-")
    assert set(dataset.output_directory.rglob("*")) == paths
    assert not model.exists()


def test_export_is_submitted_with_a_process_for_each_core(dataset, service, capsys):
    dataset.label()
    directory = dataset.directory / "export"
    arguments = ["export", str(dataset.output_directory), "--format=imagefolder", f"--out={directory}"]
    arguments += ["--runner=dataflow", "--", "--sdk_container_image=example/image"]

    assert main([*arguments, *create_cloud_options(dataset, service), "--dry_run=True"]) == 0
    assert "submitted nothing" in capsys.readouterr().out
    assert not list(directory.iterdir())

    service.state = "JOB_STATE_DONE"  # The fake runs no step, so the export must not count as complete.
    assert main([*arguments, *create_cloud_options(dataset, service)]) == 1
    assert "ended without completing" in capsys.readouterr().err
    assert [path.name for path in directory.iterdir()] == ["incomplete-export"]
    (job,) = service.submitted
    (pool,) = job["environment"]["workerPools"]
    assert job["name"].startswith("faceworth-export-")
    assert pool["machineType"] == "c3d-standard-8"
    assert pool["numThreadsPerWorker"] == 1
    assert "no_use_multiple_sdk_containers" not in job["environment"]["experiments"]


def test_train_requests_the_gpu_for_its_steps(dataset, service, monkeypatch):
    dataset.label()
    pipelines = []
    run_pipeline = DataflowRunner.run_pipeline

    def record_pipeline(runner, pipeline):
        pipelines.append(pipeline)
        return run_pipeline(runner, pipeline)

    monkeypatch.setattr(DataflowRunner, "run_pipeline", record_pipeline)
    beam_options = [*create_cloud_options(dataset, service), "--sdk_container_image=example/image", "--dry_run=True"]
    model = dataset.directory / "quality.onnx"
    options = {"runner": "dataflow", "gpu": "nvidia-l4", "beam_options": beam_options}
    assert faceworth.train(dataset.output_directory, model, **options) is None
    assert not model.exists()
    (pipeline,) = pipelines
    hints = get_accelerator_hints(pipeline.to_runner_api())
    assert set(hints.values()) == {"type:nvidia-l4;count:1;machine_type:g2-standard-8;install-nvidia-driver:latest"}


def test_local_path_is_rejected_for_real_workers():
    storage = WorkerStorage(reads_local_files=False, has_own_environment=False)
    storage.validate_paths(["gs://bucket/out"])
    with pytest.raises(faceworth.FaceworthError, match="cannot access /photos/a.png"):
        storage.validate_paths(["gs://bucket/out", "/photos/a.png"])


def get_accelerator_hints(graph):
    """Return the hint of each step that has one, by the name of the step's parent."""
    components = graph.components
    hints = {}
    for step in components.transforms.values():
        if step.subtransforms or not step.environment_id:
            continue
        hint = components.environments[step.environment_id].resource_hints.get("beam:resources:accelerator:v1")
        if hint:
            hints[step.unique_name.split("/")[-2]] = hint.decode()
    return hints


def test_gpu_job_is_submitted_with_its_options_and_packages(dataset, service, capsys):
    dataset.label()  # Replaces the workers' output
    service.state = "JOB_STATE_DONE"
    assert submit_job(dataset, service, ["--gpu=nvidia-l4"], ["--machine_type=g2-standard-24"]) == 0
    assert "console.cloud.google.com/dataflow/jobs/europe-west4/2027-01-04_1?project=p" in capsys.readouterr().err

    (job,) = service.submitted
    environment = job["environment"]
    (pool,) = environment["workerPools"]
    assert not environment.get("serviceOptions")
    (staged_graph,) = dataset.directory.glob("staging/**/pipeline.pb")
    hints = get_accelerator_hints(beam_runner_api_pb2.Pipeline.FromString(staged_graph.read_bytes()))
    expected_hint = "type:nvidia-l4;count:2;machine_type:g2-standard-24;install-nvidia-driver:latest"
    assert hints == dict.fromkeys(["EmbedPendingBlocks", "TryOtherFaces", "SearchTiles"], expected_hint)
    assert "no_use_multiple_sdk_containers" in environment["experiments"]
    assert pool["diskSizeGb"] == 100
    assert pool["numThreadsPerWorker"] == 6
    assert [path.read_bytes() for path in dataset.output_directory.glob("embeddings/weights/*")] == [
        dataset.network.read_bytes()
    ]

    (wheel,) = dataset.directory.glob("staging/**/faceworth-*.whl")
    assert "faceworth/report/templates/report.html" in zipfile.ZipFile(wheel).namelist()
    pip_install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    subprocess.run([*pip_install, "--target", dataset.directory / "site", wheel], check=True)
    (requirements,) = dataset.directory.glob("staging/**/requirements.txt")
    assert {"facenet-pytorch", "gcsfs"} <= {line.partition("==")[0] for line in requirements.read_text().split()}


@pytest.mark.parametrize(
    ("gpu", "beam_options", "expected_option", "machine_type"),
    [
        (
            "nvidia-h100-80gb;provisioning_model:FLEX_START",
            [],
            "count:8;install-nvidia-driver:latest;provisioning_model:FLEX_START",
            "a3-highgpu-8g",
        ),
        (
            "nvidia-next",
            ["--flexrs_goal=COST_OPTIMIZED", "--machine_type=a9-2g"],
            "nvidia-next;count:2;install-nvidia-driver:latest",
            "a9-2g",
        ),
        (
            None,
            ["--dataflow_service_options=worker_accelerator=type:nvidia-l4;count:1;x"],
            "count:1;x",
            "g2-standard-8",
        ),
    ],
)
def test_options_that_a_resource_hint_cannot_have_pass_through(gpu, beam_options, expected_option, machine_type):
    cloud = ["--project=p", "--region=r", "--temp_location=gs://b/t", "--dry_run=True"]
    runner = DataflowRunner(PipelineOptions(cloud + beam_options), Hardware(gpu=gpu))
    values = runner.beam_options.get_all_options()
    assert values["dataflow_service_options"][0].endswith(expected_option)
    assert values["machine_type"] == machine_type
    assert runner.hardware.device == "cuda"
    assert runner.hardware.accelerator is None


def create_message(importance, text):
    return {"messageText": text, "messageImportance": f"JOB_MESSAGE_{importance}", "time": "2027-01-04T00:00:00Z"}


@pytest.mark.parametrize("state", ["JOB_STATE_RUNNING", "JOB_STATE_PENDING"])
def test_warnings_and_errors_are_shown_once_while_the_job_runs(dataset, service, capsys, state):
    dataset.label()  # Replaces the workers' output
    outputs = []

    def finish_at_third_poll():
        outputs.append(capsys.readouterr().err)
        if len(outputs) == 3:
            service.state = "JOB_STATE_DONE"

    service.state = state
    service.on_poll = staticmethod(finish_at_third_poll)
    service.messages = [
        create_message("BASIC", "Starting 1 workers"),
        create_message("WARNING", "Autoscaling: 100% of the quota is used"),
        create_message("ERROR", "Startup of the worker pool failed.\nZONE_RESOURCE_POOL_EXHAUSTED"),
        create_message("ERROR", 'Traceback (most recent call last):\n  File "a.py"\nMemoryError: of a worker'),
    ]
    assert submit_job(dataset, service, beam_options=["--sdk_container_image=example/faceworth:1"]) == 0
    assert outputs[1].splitlines() == [
        "Dataflow warning: Autoscaling: 100% of the quota is used",
        "Dataflow error: Startup of the worker pool failed. ZONE_RESOURCE_POOL_EXHAUSTED",
        "Dataflow error: MemoryError: of a worker",
    ]
    assert "Dataflow" not in outputs[2] + capsys.readouterr().err


def test_worker_error_is_one_line(dataset, service, capsys):
    text = (
        "Traceback (most recent call last):\nfaceworth.schemas.errors.FaceworthError: no references [while running 'x']"
    )
    service.messages = [create_message("ERROR", text)]
    assert submit_job(dataset, service, beam_options=["--sdk_container_image=example/faceworth:1"]) == 1
    assert capsys.readouterr().err.endswith("faceworth: error: no references\n")
    assert not list(dataset.directory.glob("staging/**/*.whl"))


def test_graph_requires_cuda_and_is_independent_of_input_size(dataset, service, monkeypatch):
    graphs = []
    devices = []
    run_pipeline = DataflowRunner.run_pipeline

    def record_graph(runner, pipeline):
        graphs.append(pipeline.to_runner_api())
        return run_pipeline(runner, pipeline)

    def record_device(job):
        devices.append(job.options.device)
        return faceworth.LabelFaces(job)

    monkeypatch.setattr(DataflowRunner, "run_pipeline", record_graph)
    monkeypatch.setattr("faceworth.commands.label.LabelFaces", record_device)
    for subject_count in (6, 200):
        write_crops(dataset.photos, subject_count, 5)
        assert submit_job(dataset, service, ["--gpu=nvidia-tesla-t4"], ["--dry_run=True"]) == 0
    small_graph, large_graph = graphs
    assert large_graph.ByteSize() == pytest.approx(small_graph.ByteSize(), rel=0.01)
    assert small_graph.ByteSize() < 1e6
    assert devices == ["cuda", "cuda"]
    assert not service.submitted


@pytest.mark.parametrize(
    ("options", "beam_options", "message"),
    [
        ([], ["--project=", "--region="], "--project, --region"),
        (["--gpu=l4"], [], "nvidia-tesla-t4"),
        (["--gpu=nvidia-l4", "--device=cpu"], [], "--device cpu"),
        (["--device=cuda"], [], "--gpu"),
        (["--gpu=nvidia-tesla-v100"], [], "nvidia-tesla-v100, because its build needs compute capability 7.5"),
        (["--gpu=nvidia-tesla-p100;count:2"], [], "7.5"),
        (["--gpu=nvidia-tesla-p4-vws"], [], "7.5"),
        ([], ["--dataflow_service_options=worker_accelerator=type:nvidia-tesla-k80;count:1"], "7.5"),
        (["--calibration=s3://bucket/out"], [], "--sdk_container_image"),
        (["--comparator=other=s3://bucket/other.onnx"], [], "--sdk_container_image"),
        (["--gpu=nvidia-l4"], ["--machine_type=n1-standard-4"], "g2-standard-8"),
        (["--gpu=nvidia-l4"], ["--dataflow_service_options=use_nvidia_mps"], "use_nvidia_mps"),
        ([], ["--regoin=x"], "--regoin"),
        ([], ["--s3_secret_access_key=x"], "--s3_secret_access_key"),
        ([], ["--dataflow_endpoint=http://127.0.0.1:1"], "--temp_location"),
    ],
)
def test_invalid_option_exits_1_before_submission(dataset, service, capsys, options, beam_options, message):
    assert submit_job(dataset, service, options, beam_options) == 1
    assert message in capsys.readouterr().err
    assert not service.submitted
    assert not dataset.output_directory.exists()


def test_manifest_of_s3_images_needs_a_worker_image(dataset, service, capsys):
    dataset.photos = dataset.directory / "set.csv"
    dataset.photos.write_text("uri,subject\nphotos/000/0.png,a\ns3://bucket/b/0.png,b\n")
    assert submit_job(dataset, service, beam_options=["--dry_run=True"]) == 1
    assert "s3://bucket/b/0.png. Copy it to gs://, or pass -- --sdk_container_image" in capsys.readouterr().err
    assert submit_job(dataset, service, beam_options=["--dry_run=True", "--sdk_container_image=example/image"]) == 0


def test_requester_pays_setting_needs_a_worker_image(dataset, service, capsys, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "gs", {"requester_pays": "p"})
    assert submit_job(dataset, service) == 1
    assert "do not inherit FSSPEC_GS_REQUESTER_PAYS" in capsys.readouterr().err
    assert not service.submitted
