"""The labelling graph."""

from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList

from faceworth.schemas.job import Job
from faceworth.transforms import AugmentProbes, EmbedFaces, GatherReferences, PlanRun, ScoreProbes, WriteLabels
from faceworth.transforms.fan_out import DataclassTransform
from faceworth.transforms.row_schema import RowSchema, predict_row_schema


@dataclass(eq=False)
class LabelFaces(DataclassTransform):
    """Label a job's samples: the whole graph of `faceworth label`.

    Input: the pipeline, or for a job from `open_job(None, ...)` a bounded PCollection of dicts or `beam.Row`s with a
    manifest's columns.
    Output: the output directory, as one string, once it contains the labels. That includes a rerun with nothing to do.

    Args:
        job: The job from `open_job`. The pipeline must run within its `with` block.

    Raises:
        FaceworthError: When the graph is built, if the input does not suit `job`. On a worker, if the samples or the
            models are invalid.
    """

    job: Job

    def expand(self, source: Any) -> beam.PCollection[str]:  # Beam accepts no union of PBegin and PCollection.
        """Plan, embed, check the identities, score and write."""
        embed = EmbedFaces(self.job.accelerator)
        embedded_runs = source | PlanRun(self.job) | embed
        calibrated_runs = embedded_runs | GatherReferences(self.job.accelerator) | ScoreProbes()
        if self.job.label_options.augment:
            calibrated_runs |= AugmentProbes(embed.accelerator, embed.shared_worker)
        runs = calibrated_runs | WriteLabels()
        wait_for_run = beam.Map(lambda _, directory, _runs: directory, self.job.output_directory, AsList(runs))
        return source.pipeline | beam.Impulse() | "WaitForRun" >> wait_for_run.with_output_types(str)

    def predict_row_schema(self, element_type: Any) -> RowSchema:
        """Return the schema for a `ReadLabels(as_rows=True)` that follows, given the type of the input's elements."""
        return predict_row_schema(self.job, element_type)
