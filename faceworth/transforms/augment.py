"""The stage that adds degraded variants of the probes. It follows the calibration, which they therefore cannot move."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.planning.pending_blocks import find_pending_blocks
from faceworth.schemas.columns import merge_columns
from faceworth.schemas.corrections import LISTED_DATASET_COLUMN
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Partition, PartitionKind
from faceworth.schemas.stages import CalibratedRun, Plan, StoredRun
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.label_columns import name_quality_columns
from faceworth.scoring.mean_scores import score_against_pools
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import has_value
from faceworth.storage.partitions import fingerprint_columns
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms import metrics
from faceworth.transforms.embed import EmbedBlocks
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, list_partitions
from faceworth.transforms.on_top_columns import compute_on_top_columns
from faceworth.transforms.range_tasks import RangeFiles, RangeFn

_FINGERPRINTED_COLUMNS = ["key", "uri", "change_token", "box", "landmarks", "degradation", "severity"]
_MAX_SPLIT_INDEX = 99999  # Begins the name of a partition of variants, so that its labels sort after all others


@dataclass(eq=False)
class AugmentProbes(DataclassTransform):
    """Embed and score the variants that the job's `augment` asks for.

    Input: one CalibratedRun. Output: the same run, with partitions of variants after its own.

    Args:
        accelerator: As for `EmbedFaces`.
        shared_worker: That of `EmbedFaces`, to load the models only once.
    """

    accelerator: str | None = None
    shared_worker: Shared = field(default_factory=Shared)

    def expand(self, runs: beam.PCollection[CalibratedRun]) -> beam.PCollection[CalibratedRun]:
        """List the variants of each partition, embed them, and score them against their sources' references."""
        partitions = AsList(runs | "ListVariants" >> MapTasks(list_partitions, ListVariantsFn()))
        scored_names = (
            runs
            | "PlanVariants" >> beam.FlatMap(plan_variants, partitions)
            | EmbedBlocks(self.accelerator, self.shared_worker)
            | "ScorePartitions" >> MapTasks(list_partitions, ScoreVariantsFn())
        )
        return runs | "AppendVariants" >> beam.Map(append_variants, partitions, AsList(scored_names))


class ListVariantsFn(RangeFn):
    """Partition -> for each k, a partition of its probes' k-th variants."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: CalibratedRun) -> Iterator[Partition]:
        """Write the samples of the variants. Their blocks follow their sources', so an edit changes few of them."""
        files = self.open_files(run)
        is_probe = np.asarray(files.read_mean_scores(partition)["is_scored"])
        if not is_probe.any():
            return
        samples = files.work_directory.read_table(WorkFile.SAMPLES, partition.name)
        faces = open_embedding_store(run.plan).read_partition_faces(partition, ["box", "landmarks"])
        sources = pa.table(merge_columns(samples, faces)).filter(is_probe)
        block_offsets = [block.offset for block in partition.blocks]
        probe_counts = np.add.reduceat(is_probe, block_offsets, dtype=int)
        for variant_number in range(1, 1 + run.job.label_options.augment):
            variants = _draw_variants(sources, variant_number, run.job.options.seed)
            name = _format_partition_name(partition.name, variant_number)
            files.work_directory.write_table(WorkFile.SAMPLES, variants, name)
            block_sizes = _name_blocks(variants, probe_counts[probe_counts > 0].tolist())
            variant_partition = Partition.from_block_sizes(name, block_sizes, PartitionKind.VARIANTS)
            yield replace(variant_partition, source_name=partition.name)


def _format_partition_name(source_name: str, variant_number: int) -> str:
    """Return a name with two groups of digits, as the files of labels require."""
    return f"{_MAX_SPLIT_INDEX}{variant_number:02d}-{source_name.replace('-', '')}"


def _name_blocks(variants: pa.Table, row_counts: list[int]) -> list[tuple[str, int]]:
    """Return the name and the row count of each consecutive block of `variants`."""
    block_sizes = []
    offset = 0
    for row_count in row_counts:
        fingerprint = fingerprint_columns(variants.slice(offset, row_count), _FINGERPRINTED_COLUMNS)
        block_sizes.append((PartitionKind.VARIANTS.format_block_name(fingerprint), row_count))
        offset += row_count
    return block_sizes


def _draw_variants(sources: pa.Table, variant_number: int, seed: int) -> pa.Table:
    from faceworth.imaging.variants import draw_degradation_spec  # Imports the image libraries

    # A move to another data set must not change the degradations.
    dataset_column = LISTED_DATASET_COLUMN if LISTED_DATASET_COLUMN in sources.column_names else "dataset"
    dataset = sources[dataset_column][0].as_py()
    sample_ids = [f"{source_id}#variant-{variant_number}" for source_id in sources["sample_id"].to_pylist()]
    specs = [draw_degradation_spec(dataset, sample_id, seed) for sample_id in sample_ids]
    columns = merge_columns(sources)
    columns["key"] = hash_keys(dataset, sample_ids)
    columns["sample_id"] = sample_ids
    columns["source_sample_id"] = sources["sample_id"]
    columns["degradation"] = [spec.degradation for spec in specs]
    columns["severity"] = [spec.severity for spec in specs]
    return pa.table(columns)


class ScoreVariantsFn(RangeFn):
    """A partition of variants -> its name, once its mean scores are written."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: StoredRun) -> Iterator[str]:
        """Score the variants of `partition`, which inherit their sources' flags."""
        with self.track_task(run, partition.row_count):
            files = self.open_files(run)
            scores = _score_variants(partition, run, files)
            files.work_directory.write_table(WorkFile.VARIANT_SCORES, scores, partition.name)
        yield partition.name


def _score_variants(partition: Partition, run: StoredRun, files: RangeFiles) -> pa.Table:
    """Return the results of the variants' sources, with the variants' own scores, qualities and status."""
    sources = files.ranges.read_results(WorkFile.MEAN_SCORES, partition.source_name)
    sources = sources.filter(sources["is_scored"])
    pool_means = ImageRows.from_table(files.ranges.read_results(WorkFile.POOL_MEANS, partition.source_name))

    store = open_embedding_store(run.plan)
    dimensions = files.gallery.model.dimensions
    embeddings, qualities = store.read_partition_embeddings(partition, dimensions)
    variants = ImageRows(files.work_directory.read_table(WorkFile.SAMPLES, partition.name), embeddings)
    faces = store.read_partition_faces(partition, ["status"])
    has_face = has_value(faces, "status", "ok")
    metrics.count_statuses({"ok": int(has_face.sum())})

    scorer = files.create_scorer(files.gallery.read_references(variants.subject_keys))
    columns = merge_columns(sources, faces)
    columns |= scorer.score_probes(variants, has_face).columns
    columns |= score_against_pools(embeddings, pool_means.embeddings, dimensions)
    for name in dimensions:
        columns[f"pooled_non_mated_mean_{name}"] = columns[f"non_mated_mean_{name}"]
    columns |= name_quality_columns(run.job.comparators, qualities)
    columns |= compute_on_top_columns(run.job, embeddings, dimensions)
    return pa.table(columns)


def plan_variants(run: CalibratedRun, partitions: Iterable[Partition]) -> Iterator[Plan]:
    """Yield the plan that embeds the `partitions` of variants, unless there are none."""
    variant_partitions = _sort_partitions(partitions)
    if not variant_partitions:
        return
    store = open_embedding_store(run.plan)
    pending_blocks = tuple(find_pending_blocks(run.job, variant_partitions, store, PartitionKind.VARIANTS))
    yield replace(
        run.plan,
        partitions=variant_partitions,
        pending_blocks=pending_blocks,
        pending_image_count=sum(block.row_count for block in pending_blocks),
        removal_allowance=None,
    )


def append_variants(run: CalibratedRun, partitions: Iterable[Partition], _scored_names: Iterable[str]) -> CalibratedRun:
    """Return `run` with the `partitions` of variants after its own.

    The side input `_scored_names` delays the result until all variants are scored.
    """
    all_partitions = run.plan.partitions + _sort_partitions(partitions)
    return replace(run, plan=replace(run.plan, partitions=all_partitions))


def _sort_partitions(partitions: Iterable[Partition]) -> tuple[Partition, ...]:
    return tuple(sorted(partitions, key=lambda partition: partition.name))
