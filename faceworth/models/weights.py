"""The default weights, downloaded once from upstream and verified."""

import hashlib
import os
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pooch
import requests
from filelock import FileLock

from faceworth.models.cache import get_cache_directory
from faceworth.schemas.errors import WeightsDownloadError


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str


@dataclass(frozen=True)
class Weights:
    file: str
    sha256: str
    source: Download  # The file itself, or a zip that contains it


_BUFFALO_L = Download(
    "https://github.com/deepinsight/insightface/releases/download/model-zoo/buffalo_l.zip",
    "80ffe37d8a5940d59a7384c201a2a38d4741f2f3c51eef46ebb28218a7b0ca2f",
)
_VGGFACE2 = Download(
    "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/20180402-114759-vggface2.pt",
    "281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b",
)
DEFAULTS = {
    "detector": Weights("det_10g.onnx", "5838f7fe053675b1c7a08b633df49e7af5495cee0493c7dcf6697200b85b5b91", _BUFFALO_L),
    "arcface": Weights(
        "w600k_r50.onnx", "4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43", _BUFFALO_L
    ),
    "facenet": Weights("20180402-114759-vggface2.pt", _VGGFACE2.sha256, _VGGFACE2),
}


def compute_sha256(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch_weights(weights: Weights) -> Path:
    """Return a verified copy from faceworth's, InsightFace's or torch's cache, downloading it if there is none."""
    target = get_cache_directory() / weights.file
    torch_home = Path(os.environ.get("TORCH_HOME", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")))
    other_caches = [Path("~/.insightface/models/buffalo_l"), torch_home / "checkpoints", torch_home / "hub/checkpoints"]
    with FileLock(get_cache_directory() / "download.lock"):
        for path in [target, *(directory.expanduser() / weights.file for directory in other_caches)]:
            if path.is_file() and compute_sha256(path) == weights.sha256:
                return path
        try:
            _download_weights(weights, target)
        except (requests.RequestException, ValueError) as error:
            cause = "its SHA-256 is wrong" if type(error) is ValueError else type(error).__name__
            raise WeightsDownloadError(
                f"cannot download {weights.file} ({cause}). Get it from {weights.source.url} "
                f"and put it at {target}, or name your own file with --detector or --comparator NAME=FILE"
            ) from None
    return target


def _download_weights(weights: Weights, target: Path) -> None:
    url = weights.source.url
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=20)
    saved = pooch.retrieve(url, weights.source.sha256, url.rsplit("/", 1)[1], target.parent, downloader=downloader)
    if url.endswith(".zip"):
        with zipfile.ZipFile(saved) as archive, target.open("wb") as unpacked:
            member = next(name for name in archive.namelist() if Path(name).name == weights.file)
            shutil.copyfileobj(archive.open(member), unpacked)
        if compute_sha256(target) != weights.sha256:
            raise ValueError
