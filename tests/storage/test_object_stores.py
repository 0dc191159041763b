"""Complete runs against S3 and GCS servers on loopback."""

import logging
from collections import Counter

import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.readers.images import get_change_tokens
from faceworth.runners import create_runner
from faceworth.schemas.errors import StorageError
from faceworth.storage import filesystem
from faceworth.storage.directories import list_files, split_directory, walk_files
from faceworth.transforms import score
from tests.helpers import SyntheticDataset, get_column, wait_until
from tests.storage.object_servers import SECRET, serve_gcs, serve_s3

only_s3 = pytest.mark.parametrize("bucket", [serve_s3], indirect=True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("dataset"))
    (dataset.photos / "000/1.png").rename(dataset.photos / "000/Zoë [1] #2?%41.png")
    dataset.utilities = get_utilities(dataset.label())
    return dataset


@pytest.fixture(params=[serve_s3, serve_gcs])
def bucket(request, dataset, monkeypatch):
    with request.param(monkeypatch) as bucket:
        create_runner("direct", bucket.beam_options)  # Sets the storage options of this process
        for path in [dataset.network, *dataset.photos.glob("*/*")]:
            filesystem.copy_file(str(path), f"{bucket.url}/{path.relative_to(dataset.directory)}")
        bucket.requests.clear()
        yield bucket


def get_utilities(labels):
    return pytest.approx(get_column(labels, "utility_tiny"), abs=1e-4)


def count_image_requests(bucket):
    return Counter(request for request in bucket.requests if request[1].endswith(".png"))


def test_run_and_rerun_equal_local_ones_and_leak_no_secret(dataset, bucket, caplog):
    caplog.set_level(logging.INFO)
    assert get_column(bucket.label(dataset, report=True, write_scores=True), "utility_tiny") == dataset.utilities
    # One request for each image, and another for the 12 whose alignment is checked
    assert Counter(count_image_requests(bucket).values()) == {1: 18, 2: 12}
    assert len(bucket.requests) < 400
    assert {name.split("/")[0] for name in list_files(f"{bucket.url}/out")} == {
        *("embeddings", "labels", "report.html", "run.json", "scores")
    }
    for name in ("run.json", "report.html"):
        assert SECRET.encode() not in filesystem.read_bytes(f"{bucket.url}/out/{name}")
    assert SECRET not in caplog.text

    bucket.requests.clear()
    assert max(filter(None, get_column(bucket.label(dataset, scale="minmax"), "label").values())) == 100
    assert count_image_requests(bucket).total() == 12
    assert len(list_files(f"{bucket.url}/out/labels")) == 1
    assert not list_files(f"{bucket.url}/out/scores")
    assert len(list(faceworth.FaceDataset(f"{bucket.url}/out"))) == 24


def test_manifest_costs_one_request_for_each_image(dataset, bucket):
    names = [*filter(str.isascii, list_files(str(dataset.photos))), "003/missing.png"]
    rows = [f"photos/{name},{name},{name[:3]}" for name in names]
    filesystem.write_bytes(manifest := f"{bucket.url}/set.csv", "\n".join(["uri,sample_id,subject", *rows]).encode())
    options = {"preprocess": "tiny=rgb", "aligned": "yes", "beam_options": bucket.beam_options}
    statuses = get_column(dataset.label(manifest, f"{bucket.url}/out", **options), "status")
    assert Counter(statuses.values()) == {"ok": 29, "unreadable": 1}
    counts = Counter(path for _, path in count_image_requests(bucket).elements() if "missing" not in path)
    assert 29 <= counts.total() <= 29 + 12  # The check of the alignment reads 12.


@only_s3
@pytest.mark.parametrize(("step", "expected_request_count"), [(1, 2 + 5), (4, 1 + 16)])
def test_change_tokens_do_not_depend_on_the_listing(bucket, monkeypatch, step, expected_request_count):
    """With pages of 12 names, dense paths take two pages and then single requests, and sparse ones only one page."""
    for index in range(80 if step > 1 else 29):
        filesystem.write_bytes(f"{bucket.url}/set/{index:02d}.png", bytes(index))
    paths = [f"{bucket.url}/set/{index:02d}.png" for index in range(0, 76 if step > 1 else 29, step)]
    expected = list(map(filesystem.get_change_token, paths))
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "12")
    monkeypatch.setattr("faceworth.storage.remote._MIN_PATHS_PER_PAGE", 6)
    bucket.requests.clear()
    assert get_change_tokens(paths) == expected
    assert len(bucket.requests) == expected_request_count
    bucket.should_fail = lambda method, path: method == "GET"
    assert get_change_tokens(paths) == expected


def test_outage_fails_the_run_and_a_rerun_resumes(dataset, bucket, monkeypatch):
    monkeypatch.setattr("faceworth.storage.partitions.BLOCK_ROWS", (10, 14))

    def is_unavailable(method, path):
        has_shard = lambda: any("/tiny-" in name for name in list_files(f"{bucket.url}/out"))  # noqa: E731
        return path.endswith("005/4.png") and wait_until(has_shard, 20)

    bucket.should_fail = is_unavailable
    with pytest.raises(FaceworthError, match="005/4.png.*resume"):
        bucket.label(dataset, aligned="yes", beam_options=[*bucket.beam_options, "--direct_num_workers=1"])
    assert not list_files(f"{bucket.url}/out/labels")

    bucket.should_fail, bucket.requests = lambda method, path: False, []
    assert get_column(bucket.label(dataset, aligned="yes"), "utility_tiny") == dataset.utilities
    assert 0 < len(count_image_requests(bucket)) < 30


def test_each_operation_is_one_request_and_a_transient_error_is_retried(bucket):
    path = f"{bucket.url}/large"
    filesystem.write_bytes(path, bytes(range(256)) * 4096)
    bucket.requests.clear()
    assert filesystem.read_bytes(path, 513, 3) == b"\1\2\3"
    assert filesystem.read_bytes(path, 1 << 21, 3) == b""
    assert filesystem.get_change_token(path).startswith(f"{1 << 20}:")
    assert len(bucket.requests) == 3
    bucket.should_fail = lambda method, path: len(bucket.requests) == 4
    assert len(filesystem.read_bytes(path)) == 1 << 20
    filesystem.delete_files([path])
    assert len(bucket.requests) == 6


def test_missing_object_and_bucket_are_not_outages(dataset, bucket):
    with pytest.raises(FileNotFoundError):
        filesystem.read_bytes(f"{bucket.url}/missing")
    with pytest.raises(StorageError, match="no bucket"):
        list_files(f"{bucket.url}x/photos")
    assert len(dataset.list_samples(bucket.url)) == 30
    with pytest.raises(FaceworthError, match="--out.*not empty"):
        dataset.list_samples(bucket.url, out=bucket.url)


def test_ranges_cover_the_prefix_once_and_in_order(dataset, bucket):
    added_names = ["000-b/x.png", "000.png", "002/a/b.png", "003.png"]
    for name in (*added_names, ".hidden/x.png"):
        filesystem.write_bytes(f"{bucket.url}/photos/{name}", b"")
    ranges = split_directory(directory := f"{bucket.url}/photos")
    actual = [name for path_range in ranges for name, _ in walk_files(directory, bool, path_range)]
    assert len(ranges) == 7
    assert actual == sorted([*added_names, *list_files(str(dataset.photos))])


@only_s3
def test_endpoint_is_read_from_the_environment(dataset, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    create_runner("direct", [])
    assert len(list_files(f"{bucket.url}/photos")) == 30


@only_s3
def test_newer_of_two_concurrent_runs_publishes(dataset, bucket, monkeypatch):
    compute_calibration = score.compute_calibration

    def run_newer_job(*args):
        monkeypatch.setattr(score, "compute_calibration", compute_calibration)
        bucket.label(dataset, scale="minmax")
        return compute_calibration(*args)

    monkeypatch.setattr(score, "compute_calibration", run_newer_job)
    with pytest.raises(FaceworthError, match="newer run"):
        bucket.label(dataset)
    assert faceworth.read_run(f"{bucket.url}/out").options["scale"] == "minmax"
    assert len(faceworth.read_labels(f"{bucket.url}/out")) == 30
    assert len(list_files(f"{bucket.url}/out/labels")) == 1


def test_password_and_unsupported_scheme_are_rejected(dataset):
    with pytest.raises(FaceworthError, match="password") as error:
        dataset.label(f"s3://id:{SECRET}@bucket/photos")
    assert SECRET not in str(error.value)
    with pytest.raises(FaceworthError, match="only gs:// and s3://"):
        dataset.label("hdfs://photos")
