"""The cores and GPUs of this machine."""

import ctypes
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from loky import cpu_count

from faceworth.schemas.errors import FaceworthError

_MOUNTED_DRIVER_DIRECTORY = "/usr/local/nvidia/lib64"  # On Dataflow, where Beam's stock image does not search it
_DRIVER_LIBRARIES = ("libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1")  # Loaded by name, when they are needed
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # For each major version of CUDA


@cache
def get_cpu_count() -> int:
    """Return the number of cores that this process may use, under affinity masks and container quotas."""
    return cpu_count()


def list_gpus() -> list[str]:
    """Return torch's name for each GPU. Without a driver, torch is not imported, which saves seconds."""
    if not _has_gpu_driver():
        return []
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def require_gpus() -> list[str]:
    if gpus := list_gpus():
        return gpus
    import torch

    needed_major, version = int((torch.version.cuda or "0").partition(".")[0]), ctypes.c_int()
    if (
        (driver := _load_driver())
        and driver.cuDriverGetVersion(ctypes.byref(version)) == 0
        and version.value < 1000 * needed_major
    ):
        raise FaceworthError(
            f"--device cuda: the GPU driver supports CUDA {version.value // 1000}, but torch is built for CUDA "
            f"{needed_major}, which needs driver {_MIN_DRIVER_VERSIONS.get(needed_major, 'a later one')} or newer"
        )
    raise FaceworthError("--device cuda: torch finds no CUDA device on this worker")


def require_gpu_driver() -> None:
    """A quick check before a run, which does not import torch."""
    if not _has_gpu_driver():
        raise FaceworthError("--device cuda: there is no CUDA device, because this machine has no GPU driver")


def _has_gpu_driver() -> bool:
    return bool(_load_driver()) or os.path.exists("/dev/kfd")  # ROCm, whose GPUs torch also calls cuda


def _load_driver() -> ctypes.CDLL | None:
    """Once it is loaded, torch and Triton find it by its name, also if it is not on the library path."""
    with suppress(OSError):
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    with suppress(OSError):
        driver = ctypes.CDLL(f"{_MOUNTED_DRIVER_DIRECTORY}/libcuda.so.1", ctypes.RTLD_GLOBAL)
        os.environ.setdefault("TRITON_LIBCUDA_PATH", _MOUNTED_DRIVER_DIRECTORY)
        for name in _DRIVER_LIBRARIES:
            for path in Path(_MOUNTED_DRIVER_DIRECTORY).glob(name):
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        return driver
    return None
