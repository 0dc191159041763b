"""The default weights, downloaded once from upstream and verified."""

import os
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from faceworth.models.cache import get_cache_directory
from faceworth.models.file_hash import compute_sha256
from faceworth.schemas.errors import WeightsDownloadError

_DOWNLOAD_TIMEOUT_SECONDS = 20  # For a connection or a read, so that a machine without internet fails soon


@dataclass(frozen=True)
class Download:
    """A file at an upstream address."""

    url: str
    sha256: str


@dataclass(frozen=True)
class Weights:
    """A default model's file."""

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


def fetch_weights(weights: Weights) -> Path:
    """Return a verified copy from faceworth's, InsightFace's or torch's cache, downloading it if there is none.

    Raises:
        WeightsDownloadError: If the download fails, or has another hash.
    """
    cache_directory = get_cache_directory()
    with FileLock(cache_directory / "download.lock"):
        for directory in (cache_directory, *_list_other_caches()):
            path = directory / weights.file
            if path.is_file() and compute_sha256(path) == weights.sha256:
                return path
        target_path = cache_directory / weights.file
        _download_weights(weights, target_path)
    return target_path


def _list_other_caches() -> list[Path]:
    """Return the directories into which InsightFace and facenet-pytorch download the same files."""
    default_torch_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    torch_home = Path(os.environ.get("TORCH_HOME", default_torch_home))
    directories = [Path("~/.insightface/models/buffalo_l"), torch_home / "checkpoints", torch_home / "hub/checkpoints"]
    return [directory.expanduser() for directory in directories]


def _download_weights(weights: Weights, target_path: Path) -> None:
    # Only a first run needs these two, and their import is slow.
    import pooch
    import requests

    source = weights.source
    download_name = source.url.rpartition("/")[2]
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        path = pooch.retrieve(source.url, source.sha256, download_name, target_path.parent, downloader=downloader)
        if download_name.endswith(".zip"):
            _extract_weights(path, weights, target_path)
    except (requests.RequestException, ValueError) as error:
        # pooch reports another hash as a plain ValueError, which some errors of requests inherit from.
        cause = "its SHA-256 is wrong" if type(error) is ValueError else type(error).__name__
        raise WeightsDownloadError(
            f"cannot download {weights.file} ({cause}). Get it from {source.url} "
            f"and put it at {target_path}, or name your own file with --detector or --comparator NAME=FILE"
        ) from None


def _extract_weights(archive_path: str, weights: Weights, target_path: Path) -> None:
    with zipfile.ZipFile(archive_path) as archive, target_path.open("wb") as target:
        member_name = next(name for name in archive.namelist() if Path(name).name == weights.file)
        shutil.copyfileobj(archive.open(member_name), target)
    if compute_sha256(target_path) != weights.sha256:
        raise ValueError(f"{weights.file} has another SHA-256")
