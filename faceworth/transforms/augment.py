"""The stage that adds degraded variants of the probes. It follows the calibration, which they therefore cannot move."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList
from apache_beam.utils.shared import Shared

from faceworth.inference.planning import find_pending_blocks
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import VARIANTS_PREFIX, Partition
from faceworth.schemas.stages import CalibratedRun, GalleryRun, Plan, StoredRun
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import has_value
from faceworth.storage.partitions import fingerprint_columns
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.embed import EmbedBlocks
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, TaskFn, list_partitions
from faceworth.transforms.score import ScorePartitionFn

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
        statistics = (
            runs
            | "PlanVariants" >> beam.FlatMap(plan_variants, partitions)
            | EmbedBlocks(self.accelerator, self.shared_worker)
            | "UseGallery" >> beam.Map(use_gallery)
            | "ScorePartitions" >> MapTasks(list_partitions, ScorePartitionFn())
        )
        return runs | "AppendVariants" >> beam.Map(append_variants, partitions, AsList(statistics))


class ListVariantsFn(TaskFn):
    """Partition -> for each k, a partition of its probes' k-th variants. A variant inherits its source's flags."""

    stage = Stage.SCORING

    def process(self, partition: Partition, run: CalibratedRun) -> Iterator[Partition]:
        from faceworth.imaging.variants import draw_recipe  # Imports the image libraries

        work_directory, options = open_work_directory(run.job), run.job.options
        samples, means, checks = (
            work_directory.read_table(kind, partition.name)
            for kind in (WorkFile.SAMPLES, WorkFile.MEAN_SCORES, WorkFile.IDENTITY_CHECKS)
        )
        is_probe = has_value(means, "status", "ok") & np.asarray(means["reference_origin"].is_null())
        faces = open_embedding_store(run.plan).read_partition_faces(partition, ["box", "landmarks"])
        columns = {name: table[name].filter(is_probe) for table in (samples, faces) for name in table.column_names}
        dataset, source_ids = samples["dataset"][0].as_py(), columns["sample_id"]
        row_counts = np.add.reduceat(is_probe, [block.offset for block in partition.blocks], dtype=int)
        for number in range(1, 1 + options.augment * bool(is_probe.any())):
            recipes = [
                draw_recipe(dataset, f"{name}#variant-{number}", options.seed) for name in source_ids.to_pylist()
            ]
            degradations, severities, sample_ids = zip(*recipes, strict=True)
            added = {"source_sample_id": source_ids, "degradation": degradations, "severity": severities}
            variants = pa.table(columns | added | {"key": hash_keys(dataset, sample_ids), "sample_id": sample_ids})
            name = f"99999{number:02d}-{partition.name.replace('-', '')}"  # Sorts after the sources' partitions
            work_directory.write_table(WorkFile.SAMPLES, variants, name)
            work_directory.write_table(WorkFile.IDENTITY_CHECKS, checks.filter(is_probe), name)
            blocks = (
                variants.slice(stop - count, count)
                for count, stop in zip(row_counts, row_counts.cumsum(), strict=True)
                if count
            )
            yield Partition.from_block_sizes(
                name, [(VARIANTS_PREFIX + fingerprint_columns(b, _RECIPE_COLUMNS), len(b)) for b in blocks]
            )


def plan_variants(run: CalibratedRun, partitions: Iterable[Partition]) -> Iterator[Plan]:
    if variants := _sort_partitions(partitions):
        blocks = tuple(find_pending_blocks(run.job, variants, open_embedding_store(run.plan), VARIANTS_PREFIX))
        image_count = sum(block.row_count for block in blocks)
        yield replace(
            run.plan,
            partitions=variants,
            pending_blocks=blocks,
            pending_image_count=image_count,
            removal_allowance=None,
        )


def use_gallery(run: StoredRun) -> GalleryRun:
    return GalleryRun(run.plan, run.dimensions)


def append_variants(
    run: CalibratedRun, partitions: Iterable[Partition], _statistics: Iterable[object]
) -> CalibratedRun:
    """The side input `_statistics` delays the result until all variants are scored."""
    return replace(run, plan=replace(run.plan, partitions=run.plan.partitions + _sort_partitions(partitions)))


def _sort_partitions(partitions: Iterable[Partition]) -> tuple[Partition, ...]:
    return tuple(sorted(partitions, key=lambda partition: partition.name))
