"""faceworth as one step of your own Beam pipeline, with a filter before it and a sink after it.

    python examples/own_pipeline.py CATALOGUE.jsonl OUTPUT_DIRECTORY PARQUET_PREFIX

Each line of the catalogue is a JSON object with `uri`, `subject` and `consent`.
"""

import json
import sys

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import faceworth


def run_pipeline(catalogue_path, output_directory, parquet_prefix, **options) -> None:
    """Label the images whose subjects consented, and write each probe's URI and label. `options` select the models."""
    with faceworth.open_job(None, output_directory, **options) as job, beam.Pipeline(FnApiRunner()) as pipeline:
        _ = (
            pipeline
            | beam.io.ReadFromText(str(catalogue_path))
            | beam.Map(json.loads)
            | "KeepConsented" >> beam.Filter(lambda sample: sample["consent"])
            | faceworth.LabelFaces(job)
            | faceworth.ReadLabels(as_rows=True)
            | "KeepLabelled" >> beam.Filter(lambda row: row.label is not None)
            | beam.Select("uri", "subject", "label", "split")
            | beam.io.WriteToParquet(str(parquet_prefix), file_name_suffix=".parquet")
        )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    run_pipeline(*sys.argv[1:])
