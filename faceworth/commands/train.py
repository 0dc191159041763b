"""faceworth train"""

import math
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx

from faceworth import filesystem
from faceworth.evaluation.results import Evaluation
from faceworth.filesystem.directories import delete_directory
from faceworth.inference.hardware import require_gpus
from faceworth.models.batch_loop import add_batch_loop
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.hardware import Hardware
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import Device, PathLike, RunnerName, validate_device, validate_runner, validate_seed
from faceworth.storage.label_parts import iter_sample_uris, list_label_parts
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, resolve_links, validate_output_file
from faceworth.training.backbone import resolve_backbone
from faceworth.training.local import run_job_locally
from faceworth.training.metadata import QUALITY_NAME, list_thresholds, set_metadata
from faceworth.training.plan import TrainingPlan, plan_training
from faceworth.training.quality_graph import build_feature_model
from faceworth.training.tasks import HeldOutResult, TrainingJob, store_model

if TYPE_CHECKING:
    from faceworth.runners import Runner


@dataclass(frozen=True)
class TrainedModel:
    """The result of `faceworth.train`.

    Attributes:
        train_count: The number of images that it was fitted to, with the variants.
        validation_count: How many of those are in the split `validation`.
        test_count: The number of test images, without variants.
        test_error: The mean absolute difference from their targets. NaN if there are none.
        constant_error: That of always predicting the mean target of the training photos.
        evaluations: For each run that has test images, the EDC on them, in which the new quality is named `model`.
        notes: The target, and what was left out so that no test person is trained on.
        thresholds: The entries of the key `thresholds` in the model's metadata.
    """

    train_count: int
    validation_count: int
    test_count: int
    test_error: float
    constant_error: float
    evaluations: dict[str, Evaluation]
    notes: list[str]
    thresholds: list[dict[str, Any]]


def train(
    runs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    target: str | None = None,
    backbone: PathLike | None = None,
    device: Device = "auto",
    seed: int = 0,
    runner: RunnerName = "direct",
    gpu: str | None = None,
    beam_options: Sequence[str] = (),
) -> TrainedModel | None:
    """Fit a quality model to the splits `train` and `validation` of runs, and measure its thresholds on `test`.

    Args:
        runs: One or more output directories of `label`. A person whom one of them tests on is not trained on.
        out: The ONNX file to write. It maps N x 3 x 112 x 112 RGB crops in [0, 1] to N scores in [0, 100].
        target: The column to predict. The default is `pooled_label`, or `label` in a run without that.
        backbone: The face recognition model whose activations it reads. The default is the first ONNX comparator.
        device: `auto`, `cpu` or `cuda`, to run the backbone on.
        seed: The seed of the sample on which a large run is evaluated. The fit itself is deterministic.
        runner: `direct`, `flink` or `dataflow`. A cluster's workers must be able to write to the first run.
        gpu: The GPU type of Dataflow's workers.
        beam_options: Beam's own command-line options.

    Returns:
        The model's errors, pAUC and thresholds on the test subjects, or None after Beam's `--dry_run`.

    Raises:
        FaceworthError: If a run, an image or the backbone is missing or has changed, or there are too few labels.
    """
    validate_seed(seed)
    validate_device(device)
    validate_runner(runner, gpu)
    beam_runner = _create_beam_runner(runner, beam_options, Hardware(device, gpu))
    readers = _open_runs(runs)
    model_path = filesystem.normalize_path(out)
    validate_output_file(model_path, "--out", OutputKind.QUALITY_MODEL)
    if beam_runner is not None:
        beam_runner.validate_paths(_iter_worker_paths(readers))
        device = beam_runner.hardware.device
    plan = plan_training(readers, target, seed)
    backbone_spec = resolve_backbone(backbone, [reader.run for reader in readers])

    with _create_work_directory(runner, readers[0]) as work_directory:
        job = _create_job(plan, backbone_spec, work_directory, device)
        result = run_job_locally(job, plan) if beam_runner is None else _run_job_on_beam(job, beam_runner)
        if result is None:
            return None
        model = onnx.load_from_string(filesystem.read_bytes(job.fitted_model_path))

    evaluations = _evaluate_scores(plan, result)
    model = add_batch_loop(model)
    set_metadata(
        model,
        backbone=backbone_spec,
        runs=[reader.run for reader in readers],
        digest=plan.digest,
        evaluations=evaluations,
    )
    filesystem.write_bytes(model_path, model.SerializeToString())
    return TrainedModel(
        train_count=plan.counts.training,
        validation_count=plan.counts.validation,
        test_count=plan.counts.test,
        test_error=_compute_mean(result.model_error_sum, plan.counts.test),
        constant_error=_compute_mean(result.constant_error_sum, plan.counts.test),
        evaluations={readers[index].output_directory: evaluation for index, evaluation in evaluations.items()},
        notes=plan.notes,
        thresholds=list_thresholds(evaluations),
    )


def _create_beam_runner(name: RunnerName, beam_options: Sequence[str], hardware: Hardware) -> "Runner | None":
    """Return the runner, or None for a local run that does not need Beam. Raises FaceworthError if it is unusable."""
    if name == "direct" and hardware.device == "cuda":
        require_gpus()
    if name == "direct" and not beam_options:
        return None
    from faceworth.runners import create_runner  # Imports Beam

    return create_runner(name, beam_options, hardware)


def _open_runs(runs: PathLike | Sequence[PathLike]) -> list[RunReader]:
    """Open each distinct run, in the order of `runs`."""
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    if len(paths) == 0:
        raise FaceworthError("no run was given")
    readers: dict[str, RunReader] = {}
    for path in paths:
        canonical_path = resolve_links(filesystem.normalize_path(path))
        if canonical_path not in readers:
            readers[canonical_path] = RunReader.open(path, "train")
    return list(readers.values())


def _iter_worker_paths(readers: Sequence[RunReader]) -> Iterator[str]:
    for reader in readers:
        yield reader.output_directory
        yield from iter_sample_uris(list_label_parts(reader.output_directory))


@contextmanager
def _create_work_directory(runner_name: RunnerName, first_reader: RunReader) -> Iterator[str]:
    """Yield a temporary directory that the workers can access. For a cluster, it is inside the first run."""
    if runner_name == "direct":
        with tempfile.TemporaryDirectory(prefix="faceworth-train-") as directory:
            yield filesystem.normalize_path(directory)
        return
    directory = f"{first_reader.output_directory}/embeddings/{_create_job_name()}"
    try:
        yield directory
    finally:
        delete_directory(directory)


def _create_job_name() -> str:
    return f"train-{uuid.uuid4().hex[:12]}"


def _create_job(plan: TrainingPlan, backbone: ModelSpec, work_directory: str, device: Device) -> TrainingJob:
    """Store the network that computes the features, and return the job that runs it."""
    feature_model = build_feature_model(backbone)
    feature_spec = store_model(feature_model, f"{work_directory}/feature-model.onnx", backbone.file_name)
    return TrainingJob(plan.tasks, plan.mean_target, feature_spec, work_directory, device)


def _run_job_on_beam(job: TrainingJob, runner: "Runner") -> HeldOutResult | None:
    """Run the job's graph and return its result, or None after Beam's --dry_run."""
    from faceworth.pipelines.train import TrainQualityModel
    from faceworth.runners import run_graph

    graph = TrainQualityModel(job, runner.hardware.accelerator)
    was_submitted = run_graph(runner, graph, _create_job_name())
    if not was_submitted:
        return None
    if not filesystem.is_file(job.result_path):
        raise FaceworthError(f"the job ended without a result in {job.work_directory}; do its workers share that path?")
    return HeldOutResult.read(job.result_path)


def _evaluate_scores(plan: TrainingPlan, result: HeldOutResult) -> dict[int, Evaluation]:
    """Return the evaluation for the index of each run that has test images."""
    evaluations = {}
    for run_index, deferred_evaluation in plan.evaluations.items():
        row_indices, scores = result.get_run_scores(run_index)
        evaluations[run_index] = deferred_evaluation.evaluate(QUALITY_NAME, row_indices, scores)
    return evaluations


def _compute_mean(total: float, count: int) -> float:
    return total / count if count > 0 else math.nan
