"""The scoring stage."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.columns import STORED_QUALITIES
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSpec, Partition
from faceworth.schemas.run import Calibration
from faceworth.schemas.stages import CalibratedRun, GalleryRun
from faceworth.scoring.embeddings import has_embedding, split_by_comparator
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.mean_scores import Pools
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
        statistics = runs | "ScoreRanges" >> MapTasks(list_partitions, ScoreRangeFn())
        return runs | "Calibrate" >> beam.Map(calibrate_run, AsList(statistics))


class ScoreRangeFn(RangeFn):
    """Write the status, flags, mean scores and SER-FIQ of one range's images, and yield its statistics."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: GalleryRun) -> Iterator[RangeStatistics]:
        with self.track_range(run, partition) as files:
            statistics = _score_range(partition, run, files)
        yield statistics


def _score_range(partition: Partition, run: GalleryRun, files: RangeFiles) -> RangeStatistics:
    job = run.job
    images = files.read_images(partition)
    roles = files.work_directory.read_table(WorkFile.ROLES, partition.name)
    statuses = _compute_statuses(images, roles, files)
    is_listed = np.asarray(images.table["row_index"].is_valid())
    metrics.count_statuses(Counter(statuses[is_listed & (images.get_values("status") == "ok")]))
    is_reference = np.asarray(roles["reference_origin"].is_valid())
    is_scored = (statuses == "ok") & ~is_reference
    has_wrong_reference = is_scored & np.asarray(roles["has_wrong_reference"])
    is_flagged = has_wrong_reference | np.asarray(roles["wrong_subject"])

    anchors = pa.table({"subject_key": images.table["subject_key"], "anchor": roles["is_anchor"]})
    references = ImageRows(anchors, images.embeddings).take(np.flatnonzero(roles["is_in_gallery"]))
    scorer = files.create_scorer(references)
    unflagged = scorer.score_probes(images, is_scored & ~is_flagged)
    flagged = scorer.score_probes(images, is_scored & is_flagged)
    scores = {name: np.where(is_flagged, flagged.columns[name], values) for name, values in unflagged.columns.items()}
    pools = Pools(images, np.asarray(roles["is_pooled"]), roles["original_row"].to_numpy())
    scores |= pools.score_images(statuses == "ok", run.dimensions)
    for name, means in scorer.compute_non_mated_means(images, is_reference).items():
        scores[f"pooled_non_mated_mean_{name}"] = np.where(is_reference, means, scores[f"non_mated_mean_{name}"])

    quality_names = [f"{quality}_{name}" for quality in STORED_QUALITIES for name in run.dimensions]
    columns = {
        **{name: images.table[name] for name in (*_POSITION_COLUMNS, *quality_names)},
        **{name: roles[name] for name in roles.column_names},
        **scores,
        **compute_on_top_columns(job, images.embeddings, run.dimensions),
        "status": pa.array(statuses, pa.string()),
        "is_scored": is_scored,
        "is_kept": images.get_mask("is_kept"),
        "wrong_reference": has_wrong_reference,
    }
    for name in columns:
        if name in quality_names or name.startswith("serfiq_on_top_"):
            columns[name] = np.where(statuses == "excluded", np.nan, columns[name])
    files.ranges.write_results(WorkFile.MEAN_SCORES, partition.name, pa.table(columns))
    probe_rows = np.flatnonzero(is_scored)
    if job.label_options.augment:
        pool_means = ImageRows(images.table.select(_POSITION_COLUMNS).take(probe_rows), pools.compute_means(probe_rows))
        files.ranges.write_results(WorkFile.POOL_MEANS, partition.name, pool_means.to_table())
    if job.label_options.write_scores:
        path = f"{get_staging_directory(job)}/scores/{format_part_file_name(partition.name, job.id)}"
        write_scores(path, images.take(probe_rows), files.gallery.iter_references(), run.dimensions)
    return RangeStatistics(partition.name, unflagged.statistics, flagged.statistics)


def _compute_statuses(images: ImageRows, roles: pa.Table, files: RangeFiles) -> np.ndarray:
    """A probe with the bytes of any subject's reference is a copy too."""
    statuses = images.get_values("status").astype(object)
    is_reference = np.asarray(roles["reference_origin"].is_valid())
    is_probe = (statuses == "ok") & ~is_reference
    is_copy = is_reference[roles["original_row"]] | files.gallery.has_reference_digest(images.table["digest"])
    statuses[is_probe & (images.count_in_subject(np.asarray(roles["is_in_gallery"])) == 0)] = "no_reference"
    statuses[is_probe & is_copy] = "copy_of_reference"
    statuses[images.get_mask("is_dropped")] = "excluded"
    return statuses


def compute_on_top_columns(job: Job, embeddings: np.ndarray, dimensions: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return the SER-FIQ of each model of `--on-top`."""
    views = split_by_comparator(embeddings, dimensions)
    return {
        f"serfiq_on_top_{spec.name}": _compute_on_top_serfiq(spec, views[spec.name], job.options.seed)
        for spec in job.on_top
    }


def _compute_on_top_serfiq(spec: ModelSpec, embeddings: np.ndarray, seed: int) -> np.ndarray:
    from faceworth.models.on_top import OnTopModel  # Imports torch

    model = OnTopModel.load(fetch_staged_weights(spec).path)
    if model.dimension != embeddings.shape[1]:
        raise FaceworthError(f"--on-top {spec.name} expects {model.dimension} dimensions, not {embeddings.shape[1]}")
    return np.where(has_embedding(embeddings), model.compute_serfiq(embeddings, seed), np.nan)


def calibrate_run(run: GalleryRun, statistics: Iterable[RangeStatistics]) -> CalibratedRun:
    """Add the ranges' statistics in their order, which gives the same bits on every runner."""
    ordered = sorted(statistics, key=lambda item: item.range_name)
    names = run.job.comparator_names
    unflagged = {name: sum((item.unflagged[name] for item in ordered), ScoreStatistics()) for name in names}
    totals = {name: sum((item.flagged[name] for item in ordered), unflagged[name]) for name in names}
    directory = run.job.calibration_directory
    if not directory:
        _validate_separation(run.job, totals, {name: compute_calibration(name, totals[name]) for name in names})
        calibration = {name: compute_calibration(name, unflagged[name]) for name in names}
        return CalibratedRun(run.plan, run.dimensions, calibration)
    if not any(total.mated.count for total in totals.values()):
        raise FaceworthError(NO_PROBE_MESSAGE)
    inherited = read_run(directory).calibration
    _validate_separation(run.job, totals, inherited)
    return CalibratedRun(run.plan, run.dimensions, {name: inherited[name] for name in names})


def _validate_separation(
    job: Job, totals: Mapping[str, ScoreStatistics], calibration: Mapping[str, Calibration]
) -> None:
    """`totals` include the flagged probes, because removing the worst would separate even random subjects."""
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
