"""The scoring stage."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.inference.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import VARIANTS_PREFIX, ModelSpec, Partition
from faceworth.schemas.stages import CalibratedRun, GalleryRun
from faceworth.scoring.embeddings import has_embedding, split_by_comparator
from faceworth.scoring.gallery import Gallery
from faceworth.scoring.label_columns import name_quality_columns
from faceworth.scoring.moments import ScoreStatistics
from faceworth.scoring.utility import compute_calibration
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import format_part_file_name, read_run
from faceworth.storage.progress import Stage
from faceworth.storage.publishing import get_staging_directory
from faceworth.storage.score_files import write_scores
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.copies import IDENTICAL_SCORE, find_copies
from faceworth.transforms.fan_out import MapTasks, TaskFn, list_partitions

_CHANCE_SEPARATION = 0.1


@dataclass(frozen=True)
class PartitionStatistics:
    partition_name: str
    statistics_by_comparator: dict[str, ScoreStatistics]


class ScoreProbes(beam.PTransform):
    """Compute each probe's mean mated and non-mated scores, and calibrate each comparator.

    Input: one GalleryRun. Output: one CalibratedRun.

    Raises:
        FaceworthError: On a worker, if no probe has a reference, or if every d′ is below `min_separation`.
    """

    def expand(self, runs: beam.PCollection[GalleryRun]) -> beam.PCollection[CalibratedRun]:
        totals = (
            runs
            | "ScorePartitions" >> MapTasks(list_partitions, ScorePartitionFn())
            | "MergeStatistics" >> beam.CombineGlobally(MergeStatisticsFn()).as_singleton_view()
        )
        return runs | "Calibrate" >> beam.Map(calibrate_run, totals)


@dataclass(frozen=True)
class _References:
    table: pa.Table
    matrix: np.ndarray
    inherited_count: int  # The first rows come from `--calibration`.
    embeddings: dict[str, np.ndarray]
    galleries: dict[str, Gallery]

    @classmethod
    def load(cls, run: GalleryRun) -> "_References":
        work_directory = open_work_directory(run.job)
        table = work_directory.read_table(WorkFile.REFERENCES)
        matrix = work_directory.read_matrix(WorkFile.REFERENCES, run.total_dimension)
        embeddings = split_by_comparator(matrix, run.dimensions)
        subject_keys, is_anchor = table["subject_key"].to_numpy(), np.asarray(table["anchor"])
        galleries = {name: Gallery(embeddings[name], subject_keys, is_anchor) for name in embeddings}
        calibration = run.job.options.calibration
        inherited_count = len(CalibrationRun(calibration).read_references(["key"])) if calibration else 0
        return cls(table, matrix, inherited_count, embeddings, galleries)

    def find_origins(self, images: pa.Table, matrix: np.ndarray) -> pa.Array:
        """Return each image's origin if it is a reference. An inherited one must have its content, not just its id."""
        own_indices = pc.index_in(images["key"], self.table["key"][self.inherited_count :])
        indices = pc.index_in(images["key"], self.table["key"][: self.inherited_count])
        rows, references = np.flatnonzero(indices.is_valid()), indices.drop_null().to_numpy()
        is_same = np.zeros(len(images), bool)
        is_same[rows] = np.einsum("ij,ij->i", matrix[rows], self.matrix[references]) > IDENTICAL_SCORE * len(
            self.galleries
        )
        is_same |= np.asarray(pc.equal(images["digest"], self.table["digest"].take(indices)).fill_null(False))
        origins = self.table["origin"].take(pc.if_else(is_same, indices, pc.add(own_indices, self.inherited_count)))
        return pc.if_else(images["is_reference"], "given", origins)


class ScorePartitionFn(TaskFn):
    """Write each row's status, mean scores and SER-FIQ, and yield the partition's statistics."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: GalleryRun) -> Iterator[PartitionStatistics]:
        with self.track_task(run, partition.row_count):
            statistics = _score_partition(partition, run, self.load_shared(lambda: _References.load(run)))
        yield PartitionStatistics(partition.name, statistics)


def _score_partition(partition: Partition, run: GalleryRun, references: _References) -> dict[str, ScoreStatistics]:
    job, work_directory, store = run.job, open_work_directory(run.job), open_embedding_store(run.plan)
    sample_columns = ["key", "subject_key", "dataset", "sample_id", "uri", "is_reference"]
    samples = work_directory.read_table(WorkFile.SAMPLES, partition.name, sample_columns)
    faces = store.read_partition_faces(
        partition, ["status", "digest", "box", "landmarks", "yaw", "pitch", "eye_distance"]
    )
    images = pa.table({name: table[name] for table in (samples, faces) for name in table.column_names})
    matrix, qualities = store.read_partition_embeddings(partition, run.dimensions)
    embeddings = split_by_comparator(matrix, run.dimensions)

    origins = references.find_origins(images, matrix)
    statuses = faces["status"].to_numpy().astype(object)
    has_face = statuses == "ok"
    is_probe = has_face & np.asarray(origins.is_null())
    statuses[is_probe & ~np.isin(samples["subject_key"], references.table["subject_key"])] = "no_reference"
    if not (has_variants := partition.blocks[0].name.startswith(VARIANTS_PREFIX)):
        statuses[find_copies(job, images, matrix, is_probe, references.table, references.matrix)] = "copy_of_reference"
    is_scored = is_probe & (statuses == "ok")
    metrics.count_statuses(Counter(statuses[has_face]))

    columns, statistics = {"status": pa.array(statuses, pa.string()), "reference_origin": origins}, {}
    wrong_keys = references.table["subject_key"].filter(references.table["is_wrong"])
    columns["has_wrong_reference"] = is_scored & np.isin(samples["subject_key"], wrong_keys)
    for name, gallery in references.galleries.items():
        scores = gallery.score_probes(embeddings[name], samples["subject_key"].to_numpy(), is_scored)
        statistics[name] = scores.statistics
        columns |= {f"mated_mean_{name}": scores.mated_mean, f"non_mated_mean_{name}": scores.non_mated_mean}
    columns |= name_quality_columns(job.comparators, qualities)
    for spec in job.on_top:
        columns[f"serfiq_on_top_{spec.name}"] = _compute_on_top_serfiq(spec, embeddings[spec.name], job.options.seed)
    work_directory.write_table(WorkFile.MEAN_SCORES, pa.table(columns), partition.name)
    if job.options.write_scores and not has_variants:
        path = f"{get_staging_directory(job)}/scores/{format_part_file_name(partition.name, job.id)}"
        probe_embeddings = {name: rows[is_scored] for name, rows in embeddings.items()}
        write_scores(path, samples.filter(is_scored), probe_embeddings, references.table, references.embeddings)
    return statistics


def _compute_on_top_serfiq(spec: ModelSpec, embeddings: np.ndarray, seed: int) -> np.ndarray:
    from faceworth.inference.on_top import OnTopModel  # Imports torch

    model = OnTopModel.load(fetch_staged_weights(spec).path)
    if model.dimension != embeddings.shape[1]:
        raise FaceworthError(f"--on-top {spec.name} expects {model.dimension} dimensions, not {embeddings.shape[1]}")
    return np.where(has_embedding(embeddings), model.compute_serfiq(embeddings, seed), np.nan)


@beam.typehints.with_input_types(PartitionStatistics)
@beam.typehints.with_output_types(dict[str, ScoreStatistics])
class MergeStatisticsFn(beam.CombineFn):
    """PartitionStatistics -> each comparator's total.

    Floating-point addition is not associative. So the accumulators only collect, and the sums are taken in partition
    order, which gives the same bits on every runner.
    """

    def create_accumulator(self) -> list[PartitionStatistics]:
        return []

    def add_input(self, accumulator: list[PartitionStatistics], item: PartitionStatistics) -> list[PartitionStatistics]:
        accumulator.append(item)
        return accumulator

    def merge_accumulators(self, accumulators: Iterable[list[PartitionStatistics]]) -> list[PartitionStatistics]:
        return [item for accumulator in accumulators for item in accumulator]

    def extract_output(self, accumulator: list[PartitionStatistics]) -> dict[str, ScoreStatistics]:
        totals: dict[str, ScoreStatistics] = {}
        for item in sorted(accumulator, key=lambda item: item.partition_name):
            for name, statistics in item.statistics_by_comparator.items():
                totals[name] = totals.get(name, ScoreStatistics()) + statistics
        return totals


def calibrate_run(run: GalleryRun, totals: dict[str, ScoreStatistics]) -> CalibratedRun:
    options = run.job.options
    if options.calibration:
        if not any(total.mated.count for total in totals.values()):
            raise FaceworthError("no probe has a reference, here or in --calibration; check --subject and NAME=INPUT")
        inherited = read_run(options.calibration).calibration
        calibration = {name: inherited[name] for name in totals}
    else:
        calibration = {name: compute_calibration(name, total) for name, total in totals.items()}
    d_primes = {
        name: (total.mated.mean - total.non_mated.mean) / calibration[name].combined_std
        for name, total in totals.items()
    }
    # A batch of poor images has a low d′ on an earlier run's scale, and only wrong subjects have none.
    if max(d_primes.values()) < (
        min(options.min_separation, _CHANCE_SEPARATION) if options.calibration else options.min_separation
    ):
        values = ", ".join(f"{name} {d_prime:.2f}" for name, d_prime in d_primes.items())
        raise FaceworthError(
            f"mated and non-mated scores are not separated (d': {values}), so the subjects are probably wrong and no "
            f"labels were written. Check --subject, or lower --min-separation from {options.min_separation:g}"
        )
    return CalibratedRun(run.plan, run.dimensions, calibration)
