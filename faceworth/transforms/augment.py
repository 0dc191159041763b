"""The stage that adds degraded variants of the probes. It follows the calibration, which they therefore cannot move."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.planning.plan import find_pending_blocks
from faceworth.schemas.corrections import LISTED_DATASET_COLUMN
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import VARIANTS_PREFIX, Partition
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
from faceworth.transforms.range_tasks import RangeFn
from faceworth.transforms.score import compute_on_top_columns

_RECIPE_COLUMNS = ["key", "uri", "change_token", "box", "landmarks", "degradation", "severity"]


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
        files = self.open_files(run)
        results = files.read_mean_scores(partition)
        is_probe = np.asarray(results["is_scored"])
        if not is_probe.any():
            return
        samples = files.work_directory.read_table(WorkFile.SAMPLES, partition.name)
        faces = open_embedding_store(run.plan).read_partition_faces(partition, ["box", "landmarks"])
        columns = {name: table[name] for table in (samples, faces) for name in table.column_names}
        sources = pa.table(columns).filter(is_probe)
        row_counts = np.add.reduceat(is_probe, [block.offset for block in partition.blocks], dtype=int)
        row_counts = row_counts[row_counts > 0]
        for number in range(1, 1 + run.job.label_options.augment):
            variants = _draw_variants(sources, number, run.job.options.seed)
            name = f"99999{number:02d}-{partition.name.replace('-', '')}"  # Sorts after the sources' partitions
            files.work_directory.write_table(WorkFile.SAMPLES, variants, name)
            blocks = map(variants.slice, row_counts.cumsum() - row_counts, row_counts)
            sizes = [(VARIANTS_PREFIX + fingerprint_columns(block, _RECIPE_COLUMNS), len(block)) for block in blocks]
            yield replace(Partition.from_block_sizes(name, sizes), source_name=partition.name)


def _draw_variants(sources: pa.Table, number: int, seed: int) -> pa.Table:
    from faceworth.imaging.variants import draw_recipe  # Imports the image libraries

    # A move to another data set must not change the recipes.
    dataset_column = LISTED_DATASET_COLUMN if LISTED_DATASET_COLUMN in sources.column_names else "dataset"
    dataset = sources[dataset_column][0].as_py()
    recipes = [draw_recipe(dataset, f"{name}#variant-{number}", seed) for name in sources["sample_id"].to_pylist()]
    degradations, severities, sample_ids = zip(*recipes, strict=True)
    columns = dict(zip(sources.column_names, sources.columns, strict=True))
    columns |= {"source_sample_id": sources["sample_id"], "degradation": degradations, "severity": severities}
    return pa.table(columns | {"key": hash_keys(dataset, sample_ids), "sample_id": sample_ids})


class ScoreVariantsFn(RangeFn):
    """Write the mean scores of one partition of variants, which inherit their sources' flags. Yield its name."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: StoredRun) -> Iterator[str]:
        with self.track_task(run, partition.row_count):
            files = self.open_files(run)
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
            scores = scorer.score_probes(variants, has_face).columns
            columns = dict(zip(sources.column_names, sources.columns, strict=True)) | scores
            columns |= score_against_pools(embeddings, pool_means.embeddings, dimensions)
            columns |= {f"pooled_non_mated_mean_{name}": scores[f"non_mated_mean_{name}"] for name in dimensions}
            columns |= name_quality_columns(run.job.comparators, qualities)
            columns |= compute_on_top_columns(run.job, embeddings, dimensions)
            columns["status"] = faces["status"]
            files.work_directory.write_table(WorkFile.VARIANT_SCORES, pa.table(columns), partition.name)
        yield partition.name


def plan_variants(run: CalibratedRun, partitions: Iterable[Partition]) -> Iterator[Plan]:
    variants = _sort_partitions(partitions)
    if variants:
        blocks = tuple(find_pending_blocks(run.job, variants, open_embedding_store(run.plan), VARIANTS_PREFIX))
        image_count = sum(block.row_count for block in blocks)
        yield replace(
            run.plan,
            partitions=variants,
            pending_blocks=blocks,
            pending_image_count=image_count,
            removal_allowance=None,
        )


def append_variants(run: CalibratedRun, partitions: Iterable[Partition], _scored_names: Iterable[str]) -> CalibratedRun:
    """The side input `_scored_names` delays the result until all variants are scored."""
    return replace(run, plan=replace(run.plan, partitions=run.plan.partitions + _sort_partitions(partitions)))


def _sort_partitions(partitions: Iterable[Partition]) -> tuple[Partition, ...]:
    return tuple(sorted(partitions, key=lambda partition: partition.name))
