"""The graph of `faceworth train`."""

from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from faceworth.training.tasks import HeldOutResult, TrainingJob, TrainingTask
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks
from faceworth.transforms.train import FitModel, ScoreTestSplit


@dataclass(eq=False)
class TrainQualityModel(DataclassTransform):
    """The pipeline -> nothing. It writes the job's `fitted_model_path` and `result_path`."""

    job: TrainingJob
    accelerator: str | None = None  # A resource hint for the steps that run networks

    def expand(self, source: Any) -> beam.PCollection[None]:
        """Fit the model, and test it."""
        create_tasks = beam.Create(self.job.tasks, reshuffle=False).with_output_types(TrainingTask)
        tasks = source | create_tasks | DistributeTasks()
        models = tasks | FitModel(self.job, self.accelerator)
        results = tasks | ScoreTestSplit(self.job, models, self.accelerator)
        return results | "WriteResult" >> beam.Map(HeldOutResult.write, self.job.result_path)
