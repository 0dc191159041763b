"""The scoring stage."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.schemas.columns import STORED_QUALITIES, merge_columns
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.run import Calibration
from faceworth.schemas.stages import CalibratedRun, GalleryRun
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.mean_scores import Pools, SubjectScorer
from faceworth.scoring.moments import ScoreStatistics
from faceworth.scoring.utility import compute_calibration
from faceworth.storage.calibration_run import NO_PROBE_MESSAGE
from faceworth.storage.labels import format_part_file_name, read_run
from faceworth.storage.progress import Stage
from faceworth.storage.publishing import get_staging_directory
from faceworth.storage.score_files import write_scores
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import MapTasks, list_partitions
from faceworth.transforms.on_top_columns import compute_on_top_columns
from faceworth.transforms.range_tasks import RangeFiles, RangeFn

_CHANCE_SEPARATION = 0.1  # The d′ of random subjects stays below it.
_POSITION_COLUMNS = ["partition_index", "row_index"]


@dataclass(frozen=True)
class RangeStatistics:
    """Each comparator's statistics over the probes of one range."""

    range_name: str
    unflagged: dict[str, ScoreStatistics]
    flagged: dict[str, ScoreStatistics]  # As `wrong_subject` or `wrong_reference`


class ScoreProbes(beam.PTransform):
    """Compute each probe's mean mated and non-mated scores, and calibrate each comparator on the unflagged ones.

    Input: one GalleryRun. Output: one CalibratedRun.

    Raises:
        FaceworthError: On a worker, if no probe has a reference, or if every d′ is below `min_separation`.
    """

    def expand(self, runs: beam.PCollection[GalleryRun]) -> beam.PCollection[CalibratedRun]:
        """Score each range, and calibrate on the statistics of all."""
        statistics = runs | "ScoreRanges" >> MapTasks(list_partitions, ScoreRangeFn())
        return runs | "Calibrate" >> beam.Map(calibrate_run, AsList(statistics))


class ScoreRangeFn(RangeFn):
    """Partition -> the RangeStatistics of its range."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: GalleryRun) -> Iterator[RangeStatistics]:
        """Write the status, flags, mean scores and SER-FIQ of the range's images."""
        with self.track_range(run, partition) as files:
            statistics = _score_range(partition, run, files)
        yield statistics


def _score_range(partition: Partition, run: GalleryRun, files: RangeFiles) -> RangeStatistics:
    images = files.read_images(partition)
    roles = files.work_directory.read_table(WorkFile.ROLES, partition.name)
    is_reference = np.asarray(roles["reference_origin"].is_valid())
    statuses = _compute_statuses(images, roles, is_reference, files)
    _count_statuses(images, statuses)
    is_usable = statuses == "ok"
    is_scored = is_usable & ~is_reference
    has_wrong_reference = is_scored & np.asarray(roles["has_wrong_reference"])
    is_flagged = has_wrong_reference | np.asarray(roles["wrong_subject"])

    scorer = _create_scorer(images, roles, files)
    unflagged = scorer.score_probes(images, is_scored & ~is_flagged)
    flagged = scorer.score_probes(images, is_scored & is_flagged)
    columns = merge_columns(images.table.select(_POSITION_COLUMNS), roles)
    for name, unflagged_means in unflagged.columns.items():
        columns[name] = np.where(is_flagged, flagged.columns[name], unflagged_means)

    pools = Pools(images, np.asarray(roles["is_pooled"]), roles["original_row"].to_numpy())
    columns |= pools.score_images(is_usable, run.dimensions)
    for name, reference_means in scorer.compute_non_mated_means(images, is_reference).items():
        probe_means = columns[f"non_mated_mean_{name}"]
        columns[f"pooled_non_mated_mean_{name}"] = np.where(is_reference, reference_means, probe_means)

    columns |= _compute_quality_columns(images, run)
    columns["status"] = pa.array(statuses, pa.string())
    columns["is_scored"] = is_scored
    columns["is_kept"] = images.get_mask("is_kept")
    columns["wrong_reference"] = has_wrong_reference
    files.ranges.write_results(WorkFile.MEAN_SCORES, partition.name, pa.table(columns))

    job = run.job
    probe_rows = np.flatnonzero(is_scored)
    if job.label_options.augment:
        positions = images.table.select(_POSITION_COLUMNS).take(probe_rows)
        pool_means = ImageRows(positions, pools.compute_means(probe_rows))
        files.ranges.write_results(WorkFile.POOL_MEANS, partition.name, pool_means.to_table())
    if job.label_options.write_scores:
        path = f"{get_staging_directory(job)}/scores/{format_part_file_name(partition.name, job.id)}"
        write_scores(path, images.take(probe_rows), files.gallery.iter_references(), run.dimensions)
    return RangeStatistics(partition.name, unflagged.statistics, flagged.statistics)


def _create_scorer(images: ImageRows, roles: pa.Table, files: RangeFiles) -> SubjectScorer:
    table = pa.table({"subject_key": images.table["subject_key"], "anchor": roles["is_anchor"]})
    reference_rows = np.flatnonzero(roles["is_in_gallery"])
    return files.create_scorer(ImageRows(table, images.embeddings).take(reference_rows))


def _compute_statuses(images: ImageRows, roles: pa.Table, is_reference: np.ndarray, files: RangeFiles) -> np.ndarray:
    """Return each image's final status. A probe with the bytes of any subject's reference is a copy too."""
    statuses = images.get_values("status").astype(object)
    is_probe = (statuses == "ok") & ~is_reference
    has_reference = images.count_in_subject(np.asarray(roles["is_in_gallery"])) > 0
    is_copy = is_reference[roles["original_row"]] | files.gallery.has_reference_digest(images.table["digest"])
    statuses[is_probe & ~has_reference] = "no_reference"
    statuses[is_probe & is_copy] = "copy_of_reference"
    statuses[images.get_mask("is_dropped")] = "excluded"
    return statuses


def _count_statuses(images: ImageRows, statuses: np.ndarray) -> None:
    """Update the metrics with the listed images that have a face. The embedding stage has counted the others."""
    is_listed = np.asarray(images.table["row_index"].is_valid())
    has_face = images.get_values("status") == "ok"
    metrics.count_statuses(Counter(statuses[is_listed & has_face]))


def _compute_quality_columns(images: ImageRows, run: GalleryRun) -> dict[str, np.ndarray]:
    """Return the qualities that need no reference. A dropped image has none, so that nothing ranks or learns it."""
    columns = compute_on_top_columns(run.job, images.embeddings, run.dimensions)
    for quality in STORED_QUALITIES:
        for name in run.dimensions:
            columns[f"{quality}_{name}"] = images.get_values(f"{quality}_{name}")
    is_dropped = images.get_mask("is_dropped")
    return {name: np.where(is_dropped, np.nan, values) for name, values in columns.items()}


def calibrate_run(run: GalleryRun, statistics: Iterable[RangeStatistics]) -> CalibratedRun:
    """Return `run` with its calibration, or that of `--calibration`.

    The ranges' statistics are added in their order, which gives the same bits on every runner.
    """
    ranges = sorted(statistics, key=lambda item: item.range_name)
    names = run.job.comparator_names
    unflagged = {}
    totals = {}
    for name in names:
        unflagged[name] = sum((item.unflagged[name] for item in ranges), start=ScoreStatistics())
        totals[name] = sum((item.flagged[name] for item in ranges), start=unflagged[name])

    if run.job.calibration_directory:
        if not any(total.mated.count for total in totals.values()):
            raise FaceworthError(NO_PROBE_MESSAGE)
        inherited = read_run(run.job.calibration_directory).calibration
        calibration = {name: inherited[name] for name in names}
        _validate_separation(run.job, totals, calibration)
    else:
        total_calibration = {name: compute_calibration(name, totals[name]) for name in names}
        _validate_separation(run.job, totals, total_calibration)
        calibration = {name: compute_calibration(name, unflagged[name]) for name in names}
    return CalibratedRun(run.plan, run.dimensions, calibration)


def _validate_separation(
    job: Job, totals: Mapping[str, ScoreStatistics], calibration: Mapping[str, Calibration]
) -> None:
    """Raise FaceworthError if no comparator reaches `--min-separation`.

    `totals` include the flagged probes, because removing the worst would separate even random subjects.
    """
    d_primes = {
        name: (total.mated.mean - total.non_mated.mean) / calibration[name].combined_std
        for name, total in totals.items()
    }
    min_separation = job.label_options.min_separation
    # A batch of poor images has a low d′ on an earlier run's scale, and only wrong subjects have none.
    limit = min(min_separation, _CHANCE_SEPARATION) if job.calibration_directory else min_separation
    if max(d_primes.values()) < limit:
        values = ", ".join(f"{name} {d_prime:.2f}" for name, d_prime in d_primes.items())
        raise FaceworthError(
            f"mated and non-mated scores are not separated (d': {values}), so the subjects are probably wrong and no "
            f"labels were written. Check --subject, or lower --min-separation from {min_separation:g}"
        )
