"""The earlier run that `--calibration` names."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Job
from faceworth.schemas.run import Run
from faceworth.storage.gallery import GalleryStore, GalleryTable
from faceworth.storage.labels import read_run
from faceworth.storage.legacy_gallery import convert_legacy_gallery
from faceworth.storage.run_record import format_preprocessing
from faceworth.storage.work_directory import CORRECTIONS_FILE, WorkFile, open_retained_files

NO_PROBE_MESSAGE = "no probe has a reference, here or in --calibration; check --subject and NAME=INPUT"

_FIRST_SHARDED_FORMAT = 3
_MAX_SHARED_NAME_FRACTION = 0.5  # With more of an earlier data set's subject names, an input is probably that one.


class CalibrationRun:
    """A finished run whose calibration and gallery a new job takes.

    Raises:
        FaceworthError: If `directory` has no finished run, or its `embeddings/` is missing.
    """

    def __init__(self, directory: str) -> None:
        self.run = read_run(directory)
        self._directory = directory
        self._work_directory = open_retained_files(directory, self.run, "--calibration")

    def validate_job(self, job: Job) -> None:
        """Raise FaceworthError unless `job` has this run's models, scale and fusion."""
        if _get_model_identity(self.run.detector) != job.detector.identity:
            raise self._create_model_error("its detector differs")
        expected = {name: _get_model_identity(model) for name, model in self.run.comparators.items()}
        actual = {model.name: model.identity for model in job.comparators}
        differing_names = {name for name in expected | actual if expected.get(name) != actual.get(name)}
        if differing_names:
            raise self._create_model_error(f"{', '.join(sorted(differing_names))} differ")
        for model in job.comparators:
            preprocessing = self.run.comparators[model.name].get("preprocess")
            if preprocessing != format_preprocessing(model):
                raise self._create_model_error(f"{model.name} had --preprocess {preprocessing or 'rgb'}")
        for option in ("scale", "fusion"):
            value = self.run.options[option]
            if value != getattr(job.options, option):
                raise FaceworthError(f"the labels in {self._directory} use --{option} {value}; pass the same value")

    def validate_subjects(self, job: Job, subjects: pa.Table) -> None:
        """Raise FaceworthError if no probe has a reference, or if this run's subjects have another data set name."""
        earlier = self._read_subjects()
        earlier_datasets = earlier["dataset"].unique().to_pylist()
        for source in job.inputs:
            if source.selects_references and source.dataset not in earlier_datasets:
                self._validate_new_dataset(source.dataset, subjects, earlier)
        is_known = np.isin(subjects["subject_key"], earlier["subject_key"])
        has_reference = is_known | np.asarray(pc.or_(subjects["is_reference"], subjects["is_candidate"]))
        has_probe = np.asarray(pc.greater(subjects["image_count"], subjects["usable_reference_count"]))
        if not (has_reference & has_probe).any():
            raise FaceworthError(NO_PROBE_MESSAGE)

    def copy_gallery(self, target: GalleryStore, dimensions: Mapping[str, int]) -> None:
        """Give `target` this run's gallery. Its shards are linked or copied by the file system, not loaded."""
        if self.run.dimensions != dimensions:
            raise self._create_model_error(f"its embeddings have the dimensions {self.run.dimensions}")
        if self._is_legacy:
            convert_legacy_gallery(self._directory, target)
            return
        source = GalleryStore(self._work_directory)
        with self._require_gallery():
            for name in GalleryTable:
                target.write_table(name, source.read_table(name))
            path_pairs = zip(source.list_shard_paths(), target.list_shard_paths(), strict=True)
            list(prefetch(_link_file, path_pairs, target.work_directory.io_concurrency))

    def _validate_new_dataset(self, dataset: str, subjects: pa.Table, earlier: pa.Table) -> None:
        """Raise FaceworthError if the subjects of `dataset` have the names of those of an `earlier` data set."""
        names = subjects["subject"].filter(pc.equal(subjects["dataset"], dataset)).to_pylist()
        for earlier_dataset in earlier["dataset"].unique().to_pylist():
            is_shared = np.isin(hash_keys(earlier_dataset, names), earlier["subject_key"])
            if np.count_nonzero(is_shared) > _MAX_SHARED_NAME_FRACTION * len(names):
                raise FaceworthError(
                    f"most subjects of {dataset} have the names of those of {earlier_dataset} in {self._directory}. "
                    f"If they are the same people, write {earlier_dataset}=INPUT; if not, name their references"
                )

    @property
    def _is_legacy(self) -> bool:
        return self.run.format_version < _FIRST_SHARDED_FORMAT

    def _read_subjects(self) -> pa.Table:
        columns = ["dataset", "subject_key"]
        with self._require_gallery():
            if self._is_legacy:
                return self._work_directory.read_table(WorkFile.LEGACY_REFERENCES, columns=columns)
            return GalleryStore(self._work_directory).read_table(GalleryTable.PEOPLE, columns)

    @contextmanager
    def _require_gallery(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FaceworthError(
                f"--calibration requires the gallery in {self._work_directory.path}, which is incomplete; "
                "rerun `faceworth label` to restore it"
            ) from None

    def _create_model_error(self, cause: str) -> FaceworthError:
        return FaceworthError(f"the calibration in {self._directory} is from other models: {cause}")


def verify_retained_files(directory: str, run: Run) -> None:
    """Raise FaceworthError unless all that a run of the current format retains in its work directory is intact."""
    work_directory = open_retained_files(directory, run, "a rerun")
    if run.has_corrections:
        open_retained_files(directory, run, "a rerun", [CORRECTIONS_FILE])
    try:
        if run.has_labels:
            GalleryStore(work_directory).verify_files()
    except FileNotFoundError:
        raise CorruptFileError(f"the gallery in {work_directory.path} is incomplete") from None


def _get_model_identity(description: Mapping[str, str]) -> str:
    """Return the `ModelSpec.identity` of a model in run.json."""
    return description["sha256"] or description["kind"]


def _link_file(paths: tuple[str, str]) -> None:
    """Link or copy a source path to a target path. Files are replaced and never changed, so runs can share one."""
    source_path, target_path = paths
    has_same_scheme = source_path.partition(":")[0] == target_path.partition(":")[0]
    if filesystem.is_remote(source_path) and has_same_scheme:
        filesystem.copy_files([source_path], [target_path])
        return
    if not filesystem.is_remote(target_path):
        filesystem.make_directory(os.path.dirname(target_path), private=True)
        with suppress(OSError):  # Another file system, or one without hard links
            os.link(source_path, target_path)
            return
    filesystem.copy_file(source_path, target_path, private=True)
