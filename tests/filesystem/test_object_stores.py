"""Complete runs against S3 and GCS servers on loopback."""

import errno
import gzip
import logging
import os
import shutil
import zipfile
from collections import Counter

import fsspec.config
import pytest

import faceworth
from faceworth import FaceworthError, filesystem
from faceworth.filesystem.directories import list_files, split_directory, walk_files
from faceworth.filesystem.retry import call_with_retry
from faceworth.readers.images import get_change_tokens, read_images
from faceworth.runners import create_runner
from faceworth.schemas.errors import AccessDeniedError, StorageError
from faceworth.transforms import score
from tests.filesystem.object_servers import SECRET, match_no_request, serve_gcs, serve_s3
from tests.helpers import SyntheticDataset, get_column, wait_until

only_s3 = pytest.mark.parametrize("bucket", [serve_s3], indirect=True)
only_gcs = pytest.mark.parametrize("bucket", [serve_gcs], indirect=True)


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
    # The number of progress updates depends on how long the run takes.
    untimed_requests = [path for _, path in bucket.requests if "/progress/" not in path]
    assert len(untimed_requests) < 400
    entries = {name.split("/")[0] for name in list_files(f"{bucket.url}/out")}
    assert entries == {"embeddings", "labels", "report.html", "run.json", "scores"}
    for name in ("run.json", "report.html"):
        assert SECRET.encode() not in filesystem.read_bytes(f"{bucket.url}/out/{name}")
    assert SECRET not in caplog.text

    bucket.requests.clear()
    labels = get_column(bucket.label(dataset, scale="minmax"), "label")
    assert max(label for label in labels.values() if label is not None) == 100
    assert count_image_requests(bucket).total() == 12
    assert len(list_files(f"{bucket.url}/out/labels")) == 1
    assert not list_files(f"{bucket.url}/out/scores")
    assert len(list(faceworth.FaceDataset(f"{bucket.url}/out"))) == 24


def test_manifest_costs_one_request_for_each_image(dataset, bucket):
    names = [*filter(str.isascii, list_files(str(dataset.photos))), "003/missing.png"]
    manifest = write_manifest(bucket, names)
    options = {"preprocess": "tiny=rgb", "aligned": "yes", "beam_options": bucket.beam_options}
    statuses = get_column(dataset.label(manifest, f"{bucket.url}/out", **options), "status")
    assert Counter(statuses.values()) == {"ok": 29, "unreadable": 1}
    counts = Counter(path for _, path in count_image_requests(bucket).elements() if "missing" not in path)
    assert 29 <= counts.total() <= 29 + 12  # The check of the alignment reads 12.


@only_s3
@pytest.mark.parametrize(
    ("object_count", "indices", "expected_request_count"), [(29, range(29), 2 + 5), (80, range(0, 76, 4), 1 + 16)]
)
def test_change_tokens_do_not_depend_on_the_listing(bucket, monkeypatch, object_count, indices, expected_request_count):
    """With pages of 12 names, dense paths take two pages and then single requests, and sparse ones only one page."""
    for index in range(object_count):
        filesystem.write_bytes(f"{bucket.url}/set/{index:02d}.png", bytes(index))
    paths = [f"{bucket.url}/set/{index:02d}.png" for index in indices]
    expected = list(map(filesystem.get_change_token, paths))
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "12")
    monkeypatch.setattr("faceworth.filesystem.remote._MIN_PATHS_PER_PAGE", 6)
    bucket.requests.clear()
    assert get_change_tokens(paths) == expected
    assert len(bucket.requests) == expected_request_count
    bucket.should_fail = lambda method, path: method == "GET"
    assert get_change_tokens(paths) == expected


def test_outage_fails_the_run_and_a_rerun_resumes(dataset, bucket, monkeypatch):
    monkeypatch.setattr("faceworth.storage.partitions.BLOCK_ROWS", (10, 14))

    def has_shard():
        return any("/tiny-" in name for name in list_files(f"{bucket.url}/out"))

    def is_unavailable(method, path):
        return path.endswith("005/4.png") and wait_until(has_shard, 20)

    bucket.should_fail = is_unavailable
    with pytest.raises(FaceworthError, match="005/4.png.*resume"):
        bucket.label(dataset, aligned="yes", beam_options=[*bucket.beam_options, "--direct_num_workers=1"])
    assert not list_files(f"{bucket.url}/out/labels")

    bucket.should_fail = match_no_request
    bucket.requests.clear()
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


def test_opened_object_seeks_and_ends_like_a_local_file(bucket):
    path = f"{bucket.url}/short"
    filesystem.write_bytes(path, b"one\ntwo\nend")
    bucket.requests.clear()
    with filesystem.open_file(path) as file:
        assert list(file) == [b"one\n", b"two\n", b"end"]
        assert len(bucket.requests) == 2
        assert file.seek(-3, os.SEEK_END) == 8
        assert file.read(100) == b"end"
        file.seek(100)
        assert file.read() == b""
        with pytest.raises(OSError):
            file.seek(-12, os.SEEK_END)
        with pytest.raises(zipfile.BadZipFile):
            zipfile.ZipFile(file)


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
    directory = f"{bucket.url}/photos"
    ranges = split_directory(directory)
    actual = []
    for path_range in ranges:
        actual += [name for name, _ in walk_files(directory, path_range=path_range)]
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


def write_manifest(bucket, names):
    rows = [f"photos/{name},{name},{name[:3]}\n" for name in names]
    filesystem.write_bytes(f"{bucket.url}/set.csv", "".join(["uri,sample_id,subject\n", *rows]).encode())
    return f"{bucket.url}/set.csv"


def test_missing_image_is_one_row_without_the_permission_to_list(dataset, bucket, tmp_path):
    names = list(filter(str.isascii, list_files(str(dataset.photos))))
    missing_names = ["000/-first.png", "003/missing-é.png"]
    manifest = write_manifest(bucket, sorted(names + missing_names))
    bucket.forbid_listing(["set.csv", *names])
    statuses = get_column(dataset.label(manifest, tmp_path, beam_options=bucket.beam_options), "status")
    assert statuses == dict.fromkeys(names, "ok") | dict.fromkeys(missing_names, "unreadable")


def test_denial_of_every_image_or_of_a_listed_one_ends_the_run(bucket):
    paths = [f"{bucket.url}/photos/001/{index}.png" for index in range(5)]
    bucket.forbid_listing([])
    with pytest.raises(AccessDeniedError, match="001/0.png.*credentials"):
        get_change_tokens(paths)
    with pytest.raises(AccessDeniedError, match="001/0.png.*credentials"):
        list(read_images(paths, sizes=[300] * len(paths)))


@only_s3
def test_credentials_that_expire_during_the_lookup_end_the_run(bucket):
    paths = [f"{bucket.url}/photos/001/{index}.png" for index in range(5)]
    allowed_requests = iter([True])
    bucket.should_deny = lambda method, path: not next(allowed_requests, False)
    with pytest.raises(AccessDeniedError):
        get_change_tokens(paths)


def test_requester_pays_bucket_is_read_with_the_variable_that_the_error_names(dataset, bucket, monkeypatch):
    bucket.is_requester_pays = True
    with pytest.raises(StorageError, match="requester-pays") as error:
        list_files(f"{bucket.url}/photos")
    setting = next(word for word in str(error.value).split() if word.startswith("FSSPEC_"))
    monkeypatch.setattr(fsspec.config, "conf", {})
    fsspec.config.set_conf_env(fsspec.config.conf, dict([setting.split("=")]))  # As when fsspec is imported
    create_runner("direct", bucket.beam_options)
    assert len(list_files(f"{bucket.url}/photos")) == 30
    expected = (dataset.photos / "001/0.png").read_bytes()
    assert filesystem.read_bytes(f"{bucket.url}/photos/001/0.png") == expected
    assert filesystem.read_bytes(f"{bucket.url}/photos/001/0.png", 5, 9) == expected[5:14]


@only_gcs
@pytest.mark.parametrize("is_transcoding", [False, True])
def test_gzip_encoded_object_is_read_as_its_contents(bucket, is_transcoding):
    contents = bytes(range(256)) * 1000
    bucket.encoded_objects["data"] = gzip.compress(contents)
    bucket.is_transcoding = is_transcoding
    path = f"{bucket.url}/data"
    assert filesystem.read_bytes(path) == contents
    assert filesystem.get_file_size(path) == len(contents)
    for start, length in ((0, 7), (20, 7), (100_000, 7), (255_998, 7), (300_000, 7)):
        assert filesystem.read_bytes(path, start, length) == contents[start : start + length]
    assert filesystem.read_bytes(path, 1000) == contents[1000:]
    with filesystem.open_file(path) as file:
        file.seek(200_000)
        assert file.read() == contents[200_000:]
    bucket.encoded_objects["data"] = gzip.compress(b"replaced")
    assert filesystem.read_bytes(path, 2, 4) == b"plac"


@only_gcs
def test_gzip_encoded_manifest_and_archive_are_listed(dataset, bucket, tmp_path):
    manifest = "uri,subject\n" + "".join(f"photos/001/{index}.png,001\n" for index in range(5))
    bucket.encoded_objects["set.csv"] = gzip.compress(manifest.encode())
    assert len(dataset.list_samples(f"{bucket.url}/set.csv")) == 5
    shutil.make_archive(tmp_path / "faces", "tar", dataset.photos)
    bucket.encoded_objects["faces.tar"] = gzip.compress((tmp_path / "faces.tar").read_bytes())
    rows = dataset.list_samples(f"{bucket.url}/faces.tar")
    images = dict(zip(rows, read_images([row["uri"] for row in rows.values()]), strict=True))
    assert images == {name: (dataset.photos / name).read_bytes() for name in list_files(str(dataset.photos))}


def test_programming_error_in_a_client_is_no_storage_error(bucket, monkeypatch):
    def raise_type_error(*args, **kwargs):
        raise TypeError("a bug")

    for client_type in ("s3fs.S3FileSystem", "gcsfs.core.GCSFileSystem"):
        for method_name in ("cat_file", "_cat_file"):
            monkeypatch.setattr(f"{client_type}.{method_name}", raise_type_error)
    create_runner("direct", bucket.beam_options)
    with pytest.raises(TypeError, match="a bug"):
        filesystem.read_bytes(f"{bucket.url}/tiny.onnx")


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_call_count"),
    [
        (OSError(errno.EIO, "I/O error"), StorageError, 6),
        (OSError(errno.ENOSPC, "disk full"), OSError, 1),
        (TypeError("a bug"), TypeError, 1),
        (MemoryError(), MemoryError, 1),
    ],
)
def test_only_transient_io_errors_are_retried(monkeypatch, error, expected_type, expected_call_count):
    calls = []

    def raise_error():
        calls.append(error)
        raise error

    monkeypatch.setattr("faceworth.filesystem.retry._FIRST_DELAY_SECONDS", 0)
    with pytest.raises(expected_type):
        call_with_retry(raise_error, "read")
    assert len(calls) == expected_call_count
