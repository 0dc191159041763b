"""The graph of `faceworth score`."""

from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from faceworth.schemas.job import Job
from faceworth.schemas.run import Run
from faceworth.transforms import PlanRun
from faceworth.transforms.embed import EmbedBlocks
from faceworth.transforms.fan_out import DataclassTransform
from faceworth.transforms.write_qualities import WriteQualities


@dataclass(eq=False)
class ScoreFaces(DataclassTransform):
    """The pipeline -> one Run, or none if the output directory is up to date."""

    job: Job

    def expand(self, source: Any) -> beam.PCollection[Run]:
        """Plan, embed and write."""
        return source | PlanRun(self.job) | EmbedBlocks(self.job.accelerator) | WriteQualities()
