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
_ROCM_DEVICE_PATH = "/dev/kfd"  # torch calls AMD's GPUs cuda too.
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
    if device == "auto":
        return list_gpus()
    return []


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
        cause = "; ".join(problems) or "torch finds no CUDA device on this worker"
        raise FaceworthError(f"--device cuda: {cause}")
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
        if torch.version.hip or any(_supports_architecture(name, major, minor) for name in architectures):
            gpus.append(f"cuda:{index}")
        else:
            problems.append(
                f"{torch.cuda.get_device_name(index)} has the architecture sm_{major}{minor}, "
                f"and this torch is built for {', '.join(architectures)}"
            )
    return gpus, problems


def _supports_architecture(architecture: str, major: int, minor: int) -> bool:
    """Return whether a GPU of that compute capability runs code for `architecture`, such as sm_80 or compute_120."""
    code_type, _, version = architecture.partition("_")
    version_number = int(version.rstrip(string.ascii_lowercase))
    built_major, built_minor = divmod(version_number, 10)
    if code_type == "compute":  # The driver compiles it for any later GPU.
        return (major, minor) >= (built_major, built_minor)
    return major == built_major and minor >= built_minor


def _list_driver_problems(cuda_version: str | None) -> list[str]:
    """Return why torch, built for `cuda_version`, cannot use the installed driver. Without a driver it is empty."""
    driver = _load_driver()
    driver_version = ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(driver_version)) != 0:
        return []
    if not cuda_version:
        return ["this torch is built without CUDA"]
    driver_major = driver_version.value // 1000  # 12020 is CUDA 12.2.
    required_major = int(cuda_version.partition(".")[0])
    if driver_major >= required_major:
        return []
    return [
        f"the GPU driver supports CUDA {driver_major}, but torch is built for CUDA {required_major}, "
        f"which needs driver {_MIN_DRIVER_VERSIONS.get(required_major, 'a later one')} or newer"
    ]


def require_gpu_driver() -> None:
    """Raise FaceworthError if this machine has no GPU driver. It is fast, because it does not import torch."""
    if not has_gpu_driver():
        raise FaceworthError("--device cuda: there is no CUDA device, because this machine has no GPU driver")


def has_gpu_driver() -> bool:
    """Return whether this machine may have a GPU, without importing torch."""
    return bool(_load_driver()) or os.path.exists(_ROCM_DEVICE_PATH)


def _load_driver() -> ctypes.CDLL | None:
    """Load NVIDIA's driver library, or return None if there is none.

    Once it is loaded, torch and Triton find it by its name, also if it is not on the library path.
    """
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
