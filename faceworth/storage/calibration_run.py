"""The earlier run that `--calibration` names."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import REFERENCE_SCHEMA, cast_to_schema
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Job
from faceworth.scoring.embeddings import split_by_comparator
from faceworth.storage.labels import read_run
from faceworth.storage.work_directory import WorkFile, open_retained_files


class CalibrationRun:
    def __init__(self, directory: str) -> None:
        self.run, self._directory = read_run(directory), directory
        self._work_directory = open_retained_files(directory, self.run, "--calibration")

    def validate_job(self, job: Job) -> None:
        """Raise FaceworthError unless `job` has this run's models, scale and fusion."""
        if (self.run.detector["sha256"] or self.run.detector["kind"]) != (job.detector.sha256 or job.detector.kind):
            raise self._create_model_error("its detector differs")
        expected = {name: model["sha256"] or model["kind"] for name, model in self.run.comparators.items()}
        actual = {model.name: model.sha256 or model.kind for model in job.comparators}
        if differing_names := {name for name, _ in expected.items() ^ actual.items()}:
            raise self._create_model_error(f"{', '.join(sorted(differing_names))} differ")
        for model in job.comparators:
            if (preprocessing := self.run.comparators[model.name].get("preprocess")) != (
                model.preprocessing and str(model.preprocessing)
            ):
                raise self._create_model_error(f"{model.name} had --preprocess {preprocessing or 'rgb'}")
        for option in ("scale", "fusion"):
            if (value := self.run.options[option]) != getattr(job.options, option):
                raise FaceworthError(f"the labels in {self._directory} use --{option} {value}; pass the same value")

    def validate_subjects(self, job: Job, subjects: pa.Table) -> None:
        """Raise FaceworthError if references would be selected for this run's subjects, under another data set name."""
        references = self.read_references(["dataset", "subject_key"])
        datasets = references["dataset"].unique().to_pylist()
        for source in job.inputs:
            names = subjects["subject"].filter(pc.equal(subjects["dataset"], source.dataset)).to_pylist()
            for dataset in datasets if source.selects_references and source.dataset not in datasets else ():
                if 2 * np.isin(hash_keys(dataset, names), references["subject_key"]).sum() > len(names):
                    raise FaceworthError(
                        f"most subjects of {source.dataset} have the names of those of {dataset} in {self._directory}. "
                        f"If they are the same people, write {dataset}=INPUT; if not, name their references"
                    )

    def read_references(self, columns: list[str] | None = None) -> pa.Table:
        references = cast_to_schema(self._work_directory.read_table(WorkFile.REFERENCES), REFERENCE_SCHEMA)
        return references.select(columns or REFERENCE_SCHEMA.names)

    def read_reference_embeddings(self, dimensions: Mapping[str, int]) -> np.ndarray:
        """Return the references' embeddings, concatenated in the order of `dimensions`."""
        if self.run.dimensions != dimensions:
            raise self._create_model_error(f"its embeddings have the dimensions {self.run.dimensions}")
        matrix = self._work_directory.read_matrix(WorkFile.REFERENCES, sum(dimensions.values()))
        if list(self.run.dimensions) == list(dimensions):
            return matrix
        views = split_by_comparator(matrix, self.run.dimensions)
        return np.hstack([views[name] for name in dimensions])

    def _create_model_error(self, cause: str) -> FaceworthError:
        return FaceworthError(f"the calibration in {self._directory} is from other models: {cause}")
