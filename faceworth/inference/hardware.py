"""The cores and GPUs of this machine."""

import ctypes
import logging
import os
import string
from contextlib import suppress
from functools import cache
from pathlib import Path

from loky import cpu_count

from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import Device

_MOUNTED_DRIVER_DIRECTORY = "/usr/local/nvidia/lib64"  # On Dataflow, where Beam's stock image does not search it
_DRIVER_LIBRARIES = ("libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1")  # Loaded by name, when they are needed
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # For each major version of CUDA

_logger = logging.getLogger(__name__)


@cache
def get_cpu_count() -> int:
    """Return the number of cores that this process may use, under affinity masks and container quotas."""
    return cpu_count()


def select_gpus(device: Device) -> list[str]:
    """Return the GPUs that `--device` stands for, or none for the CPU. Raises FaceworthError if `cuda` has none."""
    if device == "cuda":
        return require_gpus()
    return list_gpus() if device == "auto" else []


def list_gpus() -> list[str]:
    """Return torch's name for each GPU that it can use, and warn of the others.

    Without a driver, torch is not imported, which saves seconds.
    """
    if not has_gpu_driver():
        return []
    gpus, problems = _inspect_gpus()
    for problem in problems:
        _logger.warning("%s; using %s", problem, ", ".join(gpus) or "the CPU")
    return gpus


def require_gpus() -> list[str]:
    """Return torch's name for each GPU that it can use. Raises FaceworthError, with the cause, if there is none."""
    _load_driver()
    gpus, problems = _inspect_gpus()
    if not gpus:
        raise FaceworthError(f"--device cuda: {'; '.join(problems) or 'torch finds no CUDA device on this worker'}")
    return gpus


def _inspect_gpus() -> tuple[list[str], list[str]]:
    """Return the usable GPUs, and the reasons why others are not."""
    import torch

    if not torch.cuda.is_available():
        return [], _list_driver_problems(torch.version.cuda)
    gpus = []
    problems = []
    architectures = torch.cuda.get_arch_list()
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if torch.version.hip or any(_can_run(name, major, minor) for name in architectures):
            gpus.append(f"cuda:{index}")
        else:
            problems.append(
                f"{torch.cuda.get_device_name(index)} has the architecture sm_{major}{minor}, "
                f"and this torch is built for {', '.join(architectures)}"
            )
    return gpus, problems


def _can_run(architecture: str, major: int, minor: int) -> bool:
    """Return whether a GPU of that compute capability runs code for `architecture`, such as sm_80 or compute_120."""
    kind, _, number = architecture.partition("_")
    built_major, built_minor = divmod(int(number.rstrip(string.ascii_lowercase)), 10)
    if kind == "compute":  # The driver compiles it for any later GPU.
        return (major, minor) >= (built_major, built_minor)
    return major == built_major and minor >= built_minor


def _list_driver_problems(cuda_version: str | None) -> list[str]:
    driver = _load_driver()
    driver_version = ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(driver_version)) != 0:
        return []
    if not cuda_version:
        return ["this torch is built without CUDA"]
    driver_major = driver_version.value // 1000
    needed_major = int(cuda_version.partition(".")[0])
    if driver_major >= needed_major:
        return []
    return [
        f"the GPU driver supports CUDA {driver_major}, but torch is built for CUDA {needed_major}, "
        f"which needs driver {_MIN_DRIVER_VERSIONS.get(needed_major, 'a later one')} or newer"
    ]


def require_gpu_driver() -> None:
    """A quick check before a run, which does not import torch."""
    if not has_gpu_driver():
        raise FaceworthError("--device cuda: there is no CUDA device, because this machine has no GPU driver")


def has_gpu_driver() -> bool:
    """Return whether this machine may have a GPU, without importing torch."""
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
