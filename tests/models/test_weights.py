import hashlib
import os
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from faceworth import FaceworthError
from faceworth.cli import main
from faceworth.models import weights
from faceworth.models.cache import get_cache_directory
from faceworth.models.file_hash import compute_sha256
from faceworth.models.weights import Download, Weights, fetch_weights
from faceworth.schemas.errors import WeightsDownloadError
from tests.helpers import read_rows_by_id

DIGEST = hashlib.sha256(b"weights").hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    for variable in ("HOME", "TORCH_HOME", "FACEWORTH_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    directory = tmp_path / "server"
    directory.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def test_zip_is_downloaded_once_and_a_corrupt_member_is_extracted_again(server):
    directory, url = server
    with zipfile.ZipFile(directory / "archive.zip", "w") as archive:
        archive.writestr("archive/model.onnx", b"weights")
    requested = Weights("model.onnx", DIGEST, Download(f"{url}/archive.zip", compute_sha256(directory / "archive.zip")))
    path = fetch_weights(requested)
    assert path.read_bytes() == b"weights"
    (directory / "archive.zip").unlink()
    path.write_bytes(b"wei")
    assert fetch_weights(requested).read_bytes() == b"weights"


@pytest.mark.parametrize(("content", "cause"), [(b"tampered", "SHA-256 is wrong"), (None, "HTTPError")])
def test_failed_download_names_the_url_and_the_target(server, content, cause):
    directory, url = server
    if content:
        (directory / "model.pt").write_bytes(content)
    requested = Weights("model.pt", DIGEST, Download(f"{url}/model.pt", DIGEST))
    target = get_cache_directory() / "model.pt"
    with pytest.raises(WeightsDownloadError, match=f"{cause}.*{url}/model.pt.*{target}"):
        fetch_weights(requested)
    assert not target.exists()
    target.write_bytes(b"weights")
    assert fetch_weights(requested) == target


@pytest.mark.parametrize("cache_path", ["HOME/.insightface/models/buffalo_l", "TORCH_HOME/checkpoints"])
def test_copy_in_another_librarys_cache_is_used(server, tmp_path, cache_path):
    (tmp_path / cache_path).mkdir(parents=True)
    (tmp_path / cache_path / "model").write_bytes(b"weights")
    assert (
        fetch_weights(Weights("model", DIGEST, Download(f"{server[1]}/missing", DIGEST)))
        == tmp_path / cache_path / "model"
    )


def test_label_downloads_its_defaults(server, dataset, monkeypatch):
    directory, url = server
    path = dataset.network.rename(directory / "tiny.onnx")
    source = Download(f"{url}/tiny.onnx", compute_sha256(path))
    monkeypatch.setitem(weights.DEFAULTS, "arcface", Weights("tiny.onnx", source.sha256, source))
    assert dataset.label(comparators="arcface")["000/1.png"]["utility_arcface"] > 1


def test_missing_default_weights_fail_label_but_not_the_demo(server, dataset, monkeypatch, capsys):
    for name, default in weights.DEFAULTS.items():
        monkeypatch.setitem(
            weights.DEFAULTS, name, Weights(default.file, DIGEST, Download(f"{server[1]}/missing", DIGEST))
        )
    assert main(["label", str(dataset.photos), "--out", str(dataset.output_directory)]) == 1
    assert "w600k_r50.onnx" in capsys.readouterr().err
    assert not dataset.output_directory.exists()

    assert main(["demo", "--out", str(dataset.output_directory)]) == 0
    assert "MTCNN" in capsys.readouterr().out
    labels = read_rows_by_id(dataset.output_directory).values()
    for degradation in ("blur", "noise", "exposure", "compression", "resolution", "occlusion"):
        mild, severe = (
            sum(row["label"] or 0 for row in labels if (row["degradation"], row["severity"]) == (degradation, severity))
            for severity in "15"
        )
        assert severe < 0.9 * mild
    assert "data:image/jpeg" in (dataset.output_directory / "report.html").read_text()


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoint_cannot_run_code(dataset, zipped):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(dataset.directory / "executed"),)

    torch.save({"x": MaliciousPayload()}, dataset.directory / "malicious.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(FaceworthError, match="malicious.pt.*state dict"):
        dataset.label(comparators={"x": dataset.directory / "malicious.pt"})
    assert not (dataset.directory / "executed").exists()
