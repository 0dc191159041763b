"""The two passes of `train` over the images, each with a task for every file of labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsSingleton

from faceworth.schemas.job import ModelSpec
from faceworth.training.prediction import CropFunction, load_crop_function
from faceworth.training.ridge import RidgeSums
from faceworth.training.tasks import (
    HeldOutResult,
    TrainingJob,
    TrainingTask,
    fit_model,
    score_test_rows,
    sum_training_rows,
)
from faceworth.transforms.fan_out import DataclassTransform, MergeFn, TaskFn, add_accelerator
from faceworth.transforms.metrics import NAMESPACE


@dataclass(eq=False)
class FitModel(DataclassTransform):
    """TrainingTasks -> the ModelSpec of the fitted model, which is stored in the job's work directory."""

    job: TrainingJob
    accelerator: str | None = None  # A resource hint for the step that runs the network

    def expand(self, tasks: beam.PCollection[TrainingTask]) -> beam.PCollection[ModelSpec]:
        """Sum each task's rows, merge the sums, and solve the regression."""
        job = _omit_tasks(self.job)
        sum_rows = add_accelerator(beam.ParDo(_SumTrainingRowsFn(job)), self.accelerator)
        # Each sum takes tens of megabytes. With two levels, no worker merges more than the root of their number.
        fanout = math.isqrt(len(self.job.tasks))
        return (
            tasks
            | "SumRows" >> sum_rows
            | "MergeSums" >> beam.CombineGlobally(MergeFn(RidgeSums)).with_fanout(fanout).without_defaults()
            | "Solve" >> beam.Map(fit_model, job)
        )


@dataclass(eq=False)
class ScoreTestSplit(DataclassTransform):
    """TrainingTasks -> one HeldOutResult of the one ModelSpec in `models`."""

    job: TrainingJob
    models: beam.PCollection[ModelSpec]
    accelerator: str | None = None  # A resource hint for the step that runs the network

    def expand(self, tasks: beam.PCollection[TrainingTask]) -> beam.PCollection[HeldOutResult]:
        """Score each task's test rows, and merge the results."""
        score_rows = beam.ParDo(_ScoreTestRowsFn(_omit_tasks(self.job)), AsSingleton(self.models))
        return (
            tasks
            | "ScoreRows" >> add_accelerator(score_rows, self.accelerator)
            | "MergeResults" >> beam.CombineGlobally(MergeFn(HeldOutResult)).without_defaults()
        )


class _NetworkFn(TaskFn):
    """A DoFn whose instances in a process share one loaded network."""

    def __init__(self, job: TrainingJob) -> None:
        super().__init__()
        self._job = job

    def _load_network(self, spec: ModelSpec) -> CropFunction:
        return self.load_shared(partial(load_crop_function, spec, self._job.device))


class _SumTrainingRowsFn(_NetworkFn):
    def process(self, task: TrainingTask) -> Iterator[RidgeSums]:
        """Yield the sums of the task's training rows."""
        compute_features = self._load_network(self._job.feature_model)
        counter = Metrics.counter(NAMESPACE, "images_fitted")
        yield sum_training_rows(task, compute_features, counter.inc)


class _ScoreTestRowsFn(_NetworkFn):
    def process(self, task: TrainingTask, model: ModelSpec) -> Iterator[HeldOutResult]:
        """Yield the results of `model` on the task's test rows."""
        run_model = self._load_network(model)
        counter = Metrics.counter(NAMESPACE, "images_tested")
        yield score_test_rows(task, run_model, self._job.mean_target, counter.inc)


def _omit_tasks(job: TrainingJob) -> TrainingJob:
    """Return `job` without its tasks, which every step would otherwise add to the graph again."""
    return replace(job, tasks=[])
