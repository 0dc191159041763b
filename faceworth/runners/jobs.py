"""Preparing a runner for a job of `label` or `score`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice

from faceworth import filesystem
from faceworth.readers.listing import SampleLister
from faceworth.readers.registry import create_reader
from faceworth.runners import Runner, create_runner
from faceworth.schemas.hardware import Hardware
from faceworth.schemas.job import InputSplit, Job, PathRange
from faceworth.schemas.options import JobOptions, Options


def create_job_runner(options: JobOptions, beam_arguments: Sequence[str]) -> Runner:
    """Return the runner of `options`. Raises FaceworthError if its workers cannot access the paths in them."""
    runner = create_runner(options.runner, beam_arguments, Hardware(options.device, options.gpu))
    runner.validate_paths(_iter_worker_paths(options))
    return runner


def apply_hardware[T: JobOptions](options: T, hardware: Hardware) -> T:
    """Return `options` with the device and the GPU of `hardware`."""
    return replace(options, device=hardware.device, gpu=hardware.gpu)


def iter_manifest_uris(job: Job) -> Iterator[str]:
    """Yield the images in the first rows of each manifest, which may be on other storage than the manifest."""
    lister = SampleLister(job)
    for source in job.inputs:
        reader = create_reader(source, job.options)
        if not reader.has_external_uris:
            continue
        first_split = InputSplit(0, source, reader.list_files()[0])
        tables = lister.list_samples(first_split, PathRange())
        for samples in islice(tables, 1):
            yield from samples["uri"].drop_null().to_pylist()


def _iter_worker_paths(options: JobOptions) -> Iterator[str]:
    """Yield the paths that the workers open. The launcher copies local models and lists to the output directory."""
    yield from options.inputs
    yield options.out
    if isinstance(options, Options) and options.calibration:
        yield options.calibration
    for text in _iter_option_texts(options):
        if filesystem.is_remote(text):
            yield text


def _iter_option_texts(options: JobOptions) -> Iterator[str]:
    for value in asdict(options).values():
        if isinstance(value, list):
            yield from map(str, value)
        else:
            yield str(value)
