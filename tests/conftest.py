import inspect
import os
import socket
from collections import Counter

import pytest
from apache_beam.transforms import core

import faceworth
from benchmarks.networks import write_iresnet50
from faceworth.inference.hardware import list_gpus
from faceworth.models.comparators import NeuralComparator
from faceworth.storage import partitions
from tests.helpers import ROOT, SyntheticDataset, require_resource

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any test module imports onnxruntime


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that need the runs on real faces in one process, which then computes them once."""
    for item in items:
        if {"london", "lfw", "named_run"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("real_faces"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not list_gpus():
        pytest.skip("this machine has no GPU")


@pytest.fixture(scope="session", autouse=True)
def rejected_hosts(tmp_path_factory):
    """Use a temporary cache, and reject and record every host but the loopback interface."""
    getaddrinfo = socket.getaddrinfo
    hosts = []

    def resolve_loopback_only(host, *args, **kwargs):
        if not (host in (None, "localhost", "::1") or host.startswith("127.")):
            hosts.append(host)
            raise AssertionError(f"a test tried to connect to {host}")
        return getaddrinfo(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEWORTH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        yield hosts


@pytest.fixture(scope="session", autouse=True)
def _cache_signatures():
    """Beam inspects every method of every DoFn many times, which is a third of the time of a small pipeline."""
    get_signature = core.get_signature
    signatures = {}

    def get_cached_signature(function):
        if not inspect.ismethod(function):
            return get_signature(function)
        if function.__func__ not in signatures:
            signatures[function.__func__] = get_signature(function)
        return signatures[function.__func__]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(core, "get_signature", get_cached_signature)
        yield


@pytest.fixture(autouse=True)
def _assert_no_rejected_host(rejected_hosts):
    """Fail the test also if a library has caught the rejection."""
    yield
    assert [rejected_hosts.pop() for _ in range(len(rejected_hosts))] == []


@pytest.fixture(scope="session")
def data_directory():
    directory = (ROOT / os.environ.get("FACEWORTH_TEST_DATA", "../shared")).resolve()
    require_resource((directory / "models").is_dir(), f"no faces and weights in {directory}; set FACEWORTH_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def real_models(data_directory):
    models = data_directory / "models"
    comparators = {"arcface": models / "arcface_mobilefacenet.onnx", "facenet": models / "facenet_casia_webface.pt"}
    return {"detector": models / "det_500m.onnx", "comparators": comparators}


@pytest.fixture(scope="session")
def iresnet(tmp_path_factory):
    return write_iresnet50(tmp_path_factory.mktemp("iresnet") / "r50.onnx")


@pytest.fixture(scope="session")
def london(data_directory, real_models, tmp_path_factory):
    """The output directory of a default run on the London Set. Tests must not change it."""
    directory = tmp_path_factory.mktemp("london")
    options = {"subject": r"/(\d{3})_", "references": "neutral_front/*"}
    faceworth.label(data_directory / "data/london", directory, **options, **real_models)
    return directory


@pytest.fixture(scope="session")
def lfw(data_directory, real_models, tmp_path_factory):
    """The output directory of a default run on LFW. Tests must not change it."""
    directory = tmp_path_factory.mktemp("lfw")
    faceworth.label(data_directory / "data/lfw", directory, references="*_0001.jpg", **real_models)
    return directory


@pytest.fixture(params=["london", "lfw"])
def named_run(request):
    return request.param, request.getfixturevalue(request.param)


@pytest.fixture
def dataset(tmp_path):
    return SyntheticDataset(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(partitions, "BLOCK_ROWS", (3, 6))


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", (7, 14))


@pytest.fixture
def pop_embedded_counts(monkeypatch, small_blocks):
    """A function that returns how many crops each comparator has embedded since its last call."""
    names = []
    embed_crops = NeuralComparator.embed_crops

    def count_crops(comparator, crops):
        names.extend([comparator.name] * len(crops))
        return embed_crops(comparator, crops)

    monkeypatch.setattr(NeuralComparator, "embed_crops", count_crops)
    return lambda: Counter(names.pop() for _ in range(len(names)))


@pytest.fixture
def torch_cpu_as_gpu(monkeypatch):
    """Run the GPU's code path, with its decoding processes, on two devices that are torch's CPU."""
    for name in ("hardware.list_gpus", "engine.require_gpus"):
        monkeypatch.setattr(f"faceworth.inference.{name}", lambda: ["cpu", "cpu"])
    monkeypatch.setattr("faceworth.inference.gpu.loading.BATCH_SIZE", 24)
