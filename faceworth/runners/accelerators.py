"""Dataflow's GPUs: from `--gpu` to the accelerator that the service takes."""

import re

from faceworth.schemas.errors import FaceworthError

# Each type's default machine type, and a pattern of those that support it. Its group, if any, is the GPU count.
_MACHINE_TYPES = {
    "nvidia-l4": ("g2-standard-8", r"g2-.+"),
    "nvidia-rtx-pro-6000": ("g4-standard-48", r"g4-.+"),
    "nvidia-tesla-a100": ("a2-highgpu-1g", r"a2-(?:high|mega)gpu-(\d+)g"),
    "nvidia-a100-80gb": ("a2-ultragpu-1g", r"a2-ultragpu-(\d+)g"),
    "nvidia-h100-80gb": ("a3-highgpu-8g", r"a3-highgpu-(\d+)g"),
    "nvidia-h100-mega-80gb": ("a3-megagpu-8g", r"a3-megagpu-(\d+)g"),
    "nvidia-tesla-t4": ("n1-standard-8", r"(?:n1|custom)-.+"),
}
# Compute capabilities 3.7 to 7.0, also as virtual workstations (-vws). torch's wheels have code for 7.5 and later.
_is_unsupported_type = re.compile(r"(?i)nvidia-(?:tesla-)?(?:k80|m60|p4|p40|p100|v100)(?:-.+)?").fullmatch
_GPU_COUNTS = {
    "g2-standard-24": 2,
    "g2-standard-48": 4,
    "g2-standard-96": 8,
    "g4-standard-96": 2,
    "g4-standard-192": 4,
    "g4-standard-384": 8,
}


def parse_accelerator(text: str, machine_type: str | None) -> dict[str, str]:
    """Return the options in `TYPE;NAME:VALUE;...`, with a count, a driver and, if one is known, a machine type."""
    items = (item.strip().partition(":") for item in f"type:{text.removeprefix('type:')}".split(";") if item.strip())
    options = {name: value for name, _, value in items}
    gpu_type = options["type"]
    _validate_gpu_type(gpu_type)
    default_machine_type, pattern = _MACHINE_TYPES.get(gpu_type, ("", r".+-(\d+)g|.*"))
    machine_type = options.get("machine_type") or machine_type or default_machine_type
    match = re.fullmatch(pattern, machine_type)
    if not match:
        raise FaceworthError(f"{machine_type} does not support {gpu_type}; try {default_machine_type}")
    count = options.get("count") or next(filter(None, match.groups()), str(_GPU_COUNTS.get(machine_type, 1)))
    if not count.isdigit():
        raise FaceworthError(f"--gpu {text}: the count must be a number")
    # torch's wheels need a newer driver than the default one.
    defaults = {"type": gpu_type, "count": count, "machine_type": machine_type, "install-nvidia-driver": "latest"}
    return {
        name: value or defaults.get(name, "")
        for name, value in (defaults | options).items()
        if value or name != "machine_type"
    }


def format_accelerator(options: dict[str, str]) -> str:
    """Return `options` as Dataflow's resource hint or service option takes them."""
    return ";".join(f"{name}:{value}" if value else name for name, value in options.items())


def _validate_gpu_type(gpu_type: str) -> None:
    supported_types = ", ".join(_MACHINE_TYPES)
    if not re.fullmatch(r"nvidia-[\w-]+", gpu_type):
        raise FaceworthError(f"--gpu must be an NVIDIA type of Dataflow, such as {supported_types}")
    if _is_unsupported_type(gpu_type):
        raise FaceworthError(
            f"--gpu: torch cannot run on {gpu_type}, because its build needs compute capability 7.5 (sm_75) or later; "
            f"choose one of {supported_types}"
        )
