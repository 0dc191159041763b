"""Dataflow's GPUs: from `--gpu` to the accelerator that the service takes."""

import re
from typing import NamedTuple

from faceworth.schemas.errors import FaceworthError


class _MachineTypes(NamedTuple):
    """The machine types that support one type of GPU."""

    default: str
    pattern: str  # Its group, if it has one, is the number of GPUs.


_MACHINE_TYPES = {
    "nvidia-l4": _MachineTypes("g2-standard-8", r"g2-.+"),
    "nvidia-rtx-pro-6000": _MachineTypes("g4-standard-48", r"g4-.+"),
    "nvidia-tesla-a100": _MachineTypes("a2-highgpu-1g", r"a2-(?:high|mega)gpu-(\d+)g"),
    "nvidia-a100-80gb": _MachineTypes("a2-ultragpu-1g", r"a2-ultragpu-(\d+)g"),
    "nvidia-h100-80gb": _MachineTypes("a3-highgpu-8g", r"a3-highgpu-(\d+)g"),
    "nvidia-h100-mega-80gb": _MachineTypes("a3-megagpu-8g", r"a3-megagpu-(\d+)g"),
    "nvidia-tesla-t4": _MachineTypes("n1-standard-8", r"(?:n1|custom)-.+"),
}
_ANY_MACHINE_TYPE = _MachineTypes("", r".+-(\d+)g|.*")  # For a GPU that is newer than this table
# Machine types that have several GPUs, although their names do not state it
_GPU_COUNTS = {
    "g2-standard-24": 2,
    "g2-standard-48": 4,
    "g2-standard-96": 8,
    "g4-standard-96": 2,
    "g4-standard-192": 4,
    "g4-standard-384": 8,
}
# Compute capabilities 3.7 to 7.0, also as virtual workstations (-vws). torch's wheels have code for 7.5 and later.
_match_unsupported_type = re.compile(r"(?i)nvidia-(?:tesla-)?(?:k80|m60|p4|p40|p100|v100)(?:-.+)?").fullmatch
_DRIVER_OPTION = "install-nvidia-driver"


def parse_accelerator(text: str, machine_type: str | None) -> dict[str, str]:
    """Return the options in `TYPE;NAME:VALUE;...`, with a count, a driver and, if one is known, a machine type.

    Args:
        text: The value of `--gpu`.
        machine_type: The value of Beam's `--machine_type`, which applies unless `text` has one.

    Raises:
        FaceworthError: If torch or the machine type does not support the GPU, or the count is not a number.
    """
    user_options = _split_options(text)
    gpu_type = user_options["type"]
    _validate_gpu_type(gpu_type)
    supported_types = _MACHINE_TYPES.get(gpu_type, _ANY_MACHINE_TYPE)
    machine_type = user_options.get("machine_type") or machine_type or supported_types.default
    match = re.fullmatch(supported_types.pattern, machine_type)
    if not match:
        raise FaceworthError(f"{machine_type} does not support {gpu_type}; try {supported_types.default}")
    count = user_options.get("count") or _infer_gpu_count(match)
    if not count.isdigit():
        raise FaceworthError(f"--gpu {text}: the count must be a number")

    options = {
        "type": gpu_type,
        "count": count,
        "machine_type": machine_type,
        _DRIVER_OPTION: user_options.get(_DRIVER_OPTION) or "latest",  # The default driver is too old for torch.
    }
    for name, value in user_options.items():
        options.setdefault(name, value)
    if not machine_type:
        del options["machine_type"]
    return options


def format_accelerator(options: dict[str, str]) -> str:
    """Return `options` as Dataflow's resource hint or service option takes them."""
    return ";".join(f"{name}:{value}" if value else name for name, value in options.items())


def _split_options(text: str) -> dict[str, str]:
    """Return the value of each option in `text`. The name `type` is optional, and a bare name has an empty value."""
    options = {}
    for item in f"type:{text.removeprefix('type:')}".split(";"):
        name, _, value = item.strip().partition(":")
        if name:
            options[name] = value
    return options


def _infer_gpu_count(machine_type_match: re.Match[str]) -> str:
    if machine_type_match.lastindex:
        return machine_type_match[1]
    return str(_GPU_COUNTS.get(machine_type_match.string, 1))


def _validate_gpu_type(gpu_type: str) -> None:
    supported_types = ", ".join(_MACHINE_TYPES)
    if not re.fullmatch(r"nvidia-[\w-]+", gpu_type):
        raise FaceworthError(f"--gpu must be an NVIDIA type of Dataflow, such as {supported_types}")
    if _match_unsupported_type(gpu_type):
        raise FaceworthError(
            f"--gpu: torch cannot run on {gpu_type}, because its build needs compute capability 7.5 (sm_75) or later; "
            f"choose one of {supported_types}"
        )
