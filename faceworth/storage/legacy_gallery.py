"""Converting the gallery of a run of format 1 or 2, which is one table and one matrix, to shards.

Such a run stored no centroids, so its subjects are represented by their references.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import REFERENCE_SCHEMA, cast_to_schema
from faceworth.schemas.options import SPLITS
from faceworth.scoring.gallery import GalleryMoments
from faceworth.scoring.groups import PEOPLE_SCHEMA, compute_keys, group_people
from faceworth.scoring.identity import MAX_SAMPLED_IMAGES, IdentityModel, find_checkable_images
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import compute_centroids
from faceworth.storage.gallery import GalleryStore, GalleryTable, ShardKind
from faceworth.storage.labels import find_variants, has_flag
from faceworth.storage.run_reader import RunReader
from faceworth.storage.work_directory import LEGACY_GALLERY_FILES, WorkFile, open_retained_files

_REFERENCES_PER_SHARD = 8192  # About as many as a range has
_MAX_SAMPLED_PER_SUBJECT = 16  # So that a few large subjects do not fill the sample
_PEOPLE_COLUMNS = ["dataset", "subject", "split", "flags", "resembles_dataset", "resembles_subject"]


def convert_legacy_gallery(directory: str, target: GalleryStore) -> None:
    """Write the gallery of the run in `directory` to `target`, with one shard in memory at a time."""
    reader = RunReader.open(directory, "--calibration")
    source = open_retained_files(directory, reader.run, "--calibration", LEGACY_GALLERY_FILES)
    references = cast_to_schema(source.read_table(WorkFile.LEGACY_REFERENCES), REFERENCE_SCHEMA)
    model = _fit_model(reader)
    target.write_model(model)

    keys, first_rows, subject_indices = np.unique(references["subject_key"], return_index=True, return_inverse=True)
    shard_indices = first_rows[subject_indices] // _REFERENCES_PER_SHARD
    moments = GalleryMoments()
    centroid_counts = []
    for shard_index in range(shard_indices.max() + 1):
        rows = np.flatnonzero(shard_indices == shard_index)
        embeddings = source.read_matrix_rows(WorkFile.LEGACY_REFERENCES, sum(model.dimensions.values()), rows)
        shard = ImageRows(references.take(rows), embeddings)
        images = ImageRows(shard.table.append_column("has_subject", pa.repeat(True, len(rows))), embeddings)
        centroids = compute_centroids(images, find_checkable_images(images, model.dimensions), model)
        target.write_shard(ShardKind.REFERENCES, shard_index, shard)
        target.write_shard(ShardKind.CENTROIDS, shard_index, centroids)
        moments += GalleryMoments.from_embeddings(embeddings, shard.get_mask("anchor"), model.dimensions)
        centroid_counts.append(len(centroids))
    target.write_moments(moments)
    target.write_table(GalleryTable.SHARDS, pa.table({"centroid_count": centroid_counts}))
    target.write_index()
    # The references have no subject names.
    referenced = pa.table({"subject_key": keys, "dataset": references["dataset"].take(first_rows)})
    people = _read_people(reader, cast_to_schema(referenced, PEOPLE_SCHEMA))
    target.write_table(GalleryTable.PEOPLE, people)


def _fit_model(reader: RunReader) -> IdentityModel:
    run = reader.run
    measures = ["yaw", "sharpness"]
    if run.format_version > 1:
        measures += [f"embedding_norm_{name}" for name in run.comparators]
    sample, _ = reader.sample_subjects(
        [*measures, *run.variant_columns],
        lambda labels: np.asarray(labels["subject"].is_valid()) & ~find_variants(labels),
        max_rows=MAX_SAMPLED_IMAGES,
        max_per_subject=_MAX_SAMPLED_PER_SUBJECT,
        seed=0,
    )
    embeddings = np.hstack([reader.read_embeddings(name, sample["_row"].to_numpy()) for name in run.comparators])
    sample = sample.append_column("subject_key", sample["_subject"])
    sample = sample.append_column("has_subject", sample["subject"].is_valid())
    return IdentityModel.fit(ImageRows(sample, embeddings), run.dimensions)


def _read_people(reader: RunReader, referenced: pa.Table) -> pa.Table:
    """Return the subjects of the labels, and those of `referenced` that the run had inherited in its turn."""
    tables = []
    duplicate_keys = [np.zeros((0, 2), np.uint64)]
    for labels in reader.iter_tables(_PEOPLE_COLUMNS):
        labels = labels.filter(labels["subject"].is_valid())
        tables.append(labels.group_by(["dataset", "subject", "split"], use_threads=False).aggregate([]))
        links = labels.filter(has_flag(labels, "duplicate_subject") & ~has_flag(labels, "wrong_subject"))
        subject_keys = compute_keys(links["dataset"], links["subject"])
        alias_keys = compute_keys(links["resembles_dataset"], links["resembles_subject"])
        duplicate_keys.append(np.column_stack([subject_keys, alias_keys]))
    subjects = pa.concat_tables(tables)
    keys, rows = np.unique(compute_keys(subjects["dataset"], subjects["subject"]), return_index=True)
    subjects = subjects.take(rows)
    split_indices = pc.index_in(subjects["split"], pa.array(SPLITS))
    columns = [keys, subjects["dataset"], subjects["subject"], keys, keys, split_indices]
    named = pa.table(columns, names=PEOPLE_SCHEMA.names).cast(PEOPLE_SCHEMA)
    pairs = np.concatenate(duplicate_keys)
    return group_people(referenced, named, pairs[np.isin(pairs[:, 1], keys)])
