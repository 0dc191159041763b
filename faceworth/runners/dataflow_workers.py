"""Choosing the machines, the processes and the GPUs of a Dataflow job."""

from dataclasses import replace

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

from faceworth.runners.accelerators import format_accelerator, parse_accelerator
from faceworth.runners.beam_options import set_defaults
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.hardware import Hardware

_CPU_MACHINE_TYPE = "c3d-standard-8"  # Has bfloat16 instructions
_DISK_SIZE_GB = 100  # The default disk is too small for torch and its CUDA libraries.
_MIN_MEMORY_HINT = "min_ram=16GB"  # Selects the machines of the steps without a GPU
_THREADS_PER_DEVICE = 3  # So that the device has work while a thread waits for the last blocks of its bundle
_THREADS_WITHOUT_MODELS = 1  # Each vCPU then has a process, and each task has its own threads.
_ACCELERATOR_OPTIONS = ("worker_accelerator=", "accelerator=")


def configure_workers(beam_options: PipelineOptions, hardware: Hardware) -> Hardware:
    """Set the worker options in `beam_options` that the user has not set, and return the completed `hardware`.

    With GPUs, the result's `gpu` is a resource hint, or only the type if every step has the GPUs.

    Raises:
        FaceworthError: If the GPU is invalid, or contradicts the device.
    """
    workers = beam_options.view_as(WorkerOptions)
    debug = beam_options.view_as(DebugOptions)
    set_defaults(workers, disk_size_gb=_DISK_SIZE_GB)
    if not hardware.loads_models:
        set_defaults(workers, machine_type=_CPU_MACHINE_TYPE)
        set_defaults(debug, number_of_worker_harness_threads=_THREADS_WITHOUT_MODELS)
        return hardware

    # Otherwise each vCPU would have a process with its own copy of the models.
    debug.add_experiment("no_use_multiple_sdk_containers")
    if any(option.startswith("use_nvidia_mps") for option in _list_service_settings(beam_options)):
        raise FaceworthError("remove use_nvidia_mps: one process drives all GPUs of a worker")
    gpu = _find_user_accelerator(beam_options) or hardware.gpu
    if gpu:
        if hardware.device == "cpu":
            raise FaceworthError("--gpu contradicts --device cpu")
        return replace(hardware, device="cuda", gpu=_request_gpus(beam_options, gpu))
    if hardware.device == "cuda":
        raise FaceworthError("--device cuda needs --gpu TYPE")
    set_defaults(workers, machine_type=_CPU_MACHINE_TYPE)
    set_defaults(debug, number_of_worker_harness_threads=_THREADS_PER_DEVICE)
    return hardware


def _request_gpus(beam_options: PipelineOptions, gpu: str) -> str:
    """Configure the GPUs, and return their resource hint, or only their type if every step has them."""
    cloud = beam_options.view_as(GoogleCloudOptions)
    workers = beam_options.view_as(WorkerOptions)
    accelerator = parse_accelerator(gpu, workers.machine_type)
    thread_count = _THREADS_PER_DEVICE * int(accelerator["count"])
    set_defaults(beam_options.view_as(DebugOptions), number_of_worker_harness_threads=thread_count)

    has_user_accelerator = bool(_find_user_accelerator(beam_options))
    # Right fitting does not support FlexRS, and `provisioning_model` is an option of worker_accelerator.
    supports_hint = not cloud.flexrs_goal and "provisioning_model" not in accelerator
    if supports_hint and not has_user_accelerator:
        workers.machine_type = None  # It is in the hint. The other steps get theirs from their memory.
        _add_memory_hint(beam_options.view_as(StandardOptions))
        return format_accelerator(accelerator)

    workers.machine_type = accelerator.pop("machine_type", None)
    if not has_user_accelerator:
        service_options = cloud.dataflow_service_options or []
        cloud.dataflow_service_options = [*service_options, f"worker_accelerator={format_accelerator(accelerator)}"]
    return accelerator["type"]


def _add_memory_hint(standard: StandardOptions) -> None:
    if not any("min_ram" in hint for hint in standard.resource_hints):
        standard.resource_hints = [*standard.resource_hints, _MIN_MEMORY_HINT]


def _find_user_accelerator(beam_options: PipelineOptions) -> str | None:
    """Return the accelerator that the user has requested with one of Beam's own options."""
    for option in _list_service_settings(beam_options):
        if option.startswith(_ACCELERATOR_OPTIONS):
            return option.partition("=")[2]
    return None


def _list_service_settings(beam_options: PipelineOptions) -> list[str]:
    """Return the service options, the experiments and the resource hints, each of which can request GPUs."""
    service_options = beam_options.view_as(GoogleCloudOptions).dataflow_service_options or []
    experiments = beam_options.view_as(DebugOptions).experiments or []
    resource_hints = beam_options.view_as(StandardOptions).resource_hints
    return [*service_options, *experiments, *resource_hints]
