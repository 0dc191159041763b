"""The stage that checks the identities, and builds the gallery from the given, selected and inherited references."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa

from faceworth.schemas.columns import REFERENCE_SCHEMA, cast_to_schema, merge_columns
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Partition
from faceworth.schemas.stages import EmbeddedRun, GalleryRun, MatchedRun
from faceworth.scoring.gallery import GalleryMoments
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.roles import assign_roles
from faceworth.storage.gallery import ShardKind
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, MergeFn, list_partitions
from faceworth.transforms.match import MatchSubjects
from faceworth.transforms.range_tasks import RangeFiles, RangeFn
from faceworth.transforms.resolve import ResolveSubjects


@dataclass(eq=False)
class GatherReferences(DataclassTransform):
    """Check identities, select references where none are given, and store the gallery.

    Input: one EmbeddedRun. Output: one GalleryRun.

    Args:
        accelerator: Beam's resource hint of that name, for only the search among subjects.

    Raises:
        FaceworthError: On a worker, if fewer than two subjects have a usable reference.
    """

    accelerator: str | None = None

    def expand(self, runs: beam.PCollection[EmbeddedRun]) -> beam.PCollection[GalleryRun]:
        """Check the images within and across subjects, write each range's references, and merge their moments."""
        matched_runs = runs | ResolveSubjects() | MatchSubjects(self.accelerator)
        moments = (
            matched_runs
            | "WriteReferences" >> MapTasks(list_partitions, WriteReferencesFn())
            | "MergeMoments" >> beam.CombineGlobally(MergeFn(GalleryMoments)).as_singleton_view()
        )
        return matched_runs | "CompleteGallery" >> beam.Map(complete_gallery, moments)


class WriteReferencesFn(RangeFn):
    """Partition -> the moments of the anchors of its range."""

    stage = Stage.REFERENCES

    def process(self, partition: Partition, run: MatchedRun) -> Iterator[GalleryMoments]:
        """Write the roles of the range's images and its shard of references."""
        with self.track_range(run, partition) as files:
            gallery = files.gallery
            images = files.read_images(partition)
            checks = files.work_directory.read_table(WorkFile.IDENTITY_CHECKS, partition.name)
            matches = files.work_directory.read_table(WorkFile.MATCHES, partition.name)
            roles = assign_roles(images, checks, matches, gallery.people, gallery.model, run.job.label_options)
            files.work_directory.write_table(WorkFile.ROLES, roles, partition.name)
            references = _select_new_references(images, roles)
            gallery.write_shard(ShardKind.REFERENCES, files.get_shard_index(partition.name), references)
            is_anchor = references.get_mask("anchor")
            moments = GalleryMoments.from_embeddings(references.embeddings, is_anchor, run.dimensions)
        yield moments


def _select_new_references(images: ImageRows, roles: pa.Table) -> ImageRows:
    columns = merge_columns(images.table)
    columns |= {
        "origin": roles["reference_origin"],
        "anchor": roles["is_anchor"],
        "is_wrong": roles["is_wrong_reference"],
    }
    rows = np.flatnonzero(np.asarray(roles["is_in_gallery"]) & ~images.get_mask("is_inherited"))
    table = cast_to_schema(pa.table(columns), REFERENCE_SCHEMA)
    return ImageRows(table, images.embeddings).take(rows)


def complete_gallery(run: MatchedRun, moments: GalleryMoments) -> GalleryRun:
    """Write the index of the references and the anchors' moments. Under `--calibration`, the anchors are that run's."""
    files = RangeFiles(run)
    subject_keys = files.gallery.write_index()["subject_key"]
    if len(subject_keys.unique()) < 2:
        raise FaceworthError(
            "fewer than two subjects have a usable reference: the others are unreadable or have no face"
        )
    files.gallery.write_moments(files.inherited.moments if files.inherited else moments)
    return GalleryRun(run.plan, run.dimensions)
