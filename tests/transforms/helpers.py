"""Running single transforms."""

import pickle
import tempfile
import uuid
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import faceworth
from faceworth.transforms import EmbedFaces, GatherReferences, PlanRun, ScoreProbes
from tests.helpers import write_parquet


def create_pipeline():
    return beam.Pipeline(FnApiRunner(), PipelineOptions(["--direct_num_workers=2"]))


def collect_elements(pcollection):
    """Run the pipeline of `pcollection`, and return its elements in any order."""
    with tempfile.TemporaryDirectory() as directory:
        _ = pcollection | beam.Map(lambda element: Path(directory, uuid.uuid4().hex).write_bytes(pickle.dumps(element)))
        pcollection.pipeline.run().wait_until_finish()
        return [pickle.loads(path.read_bytes()) for path in Path(directory).iterdir()]


def apply_transform(transform, *elements):
    return collect_elements(create_pipeline() | "Input" >> beam.Create(elements) | transform)


def open_embeddings_job(rows, directory, **options):
    return faceworth.open_job(
        write_parquet(rows, directory / "set.parquet"), directory / "out", report=False, **options
    )


def run_stages(job, last_stage):
    """Return the result of the stages up to the transform class `last_stage`."""
    results = create_pipeline() | PlanRun(job)
    stages = [EmbedFaces, GatherReferences, ScoreProbes]
    for stage in stages[: [PlanRun, *stages].index(last_stage)]:
        results |= stage()
    (result,) = collect_elements(results)
    return result
