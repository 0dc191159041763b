"""Another FIQA algorithm's quality scores, matched to a run's rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.id_tables import shorten_text
from faceworth.evaluation.image_ids import AMBIGUOUS, UNMATCHED, look_up_keys, match_ids
from faceworth.evaluation.score_tables import ScoreTable, read_score_table
from faceworth.evaluation.sources import ExternalScores
from faceworth.schemas.errors import FaceworthError


def read_external_scores(path: str, images: pa.Table, name: str = "") -> ExternalScores:
    """Read a file of scores, or the output of `score`.

    Args:
        path: The file or the directory.
        images: The result of `read_image_ids`, with `image_digest` if the run has it.
        name: The quality's name, which selects among several columns of scores.

    Raises:
        FaceworthError: If the file is invalid, or scores none of `images`.
    """
    table = read_score_table(path, name)
    scores = table.rows["score"].to_numpy()
    if np.isnan(scores).all():
        raise FaceworthError(f"{path}: the score column is empty")
    row_indices = _match_rows(table.rows, images)
    is_usable = (row_indices >= 0) & ~np.isnan(scores)
    if not is_usable.any():
        raise FaceworthError(f"{path} scores no image of the run: {_describe_mismatch(table, row_indices, images)}")
    scored_indices = row_indices[is_usable]
    usable_scores = scores[is_usable]
    values = np.full(len(images), np.nan)
    values[scored_indices] = usable_scores
    is_overwritten = values[scored_indices] != usable_scores
    if is_overwritten.any():
        conflicting_index = scored_indices[is_overwritten][0]
        raise FaceworthError(f"{path} has two different scores for {images['sample_id'][conflicting_index]}")

    unmatched_count = np.count_nonzero(row_indices == UNMATCHED)
    unscored_count = np.count_nonzero(np.isnan(scores))
    notes = [f"{unmatched_count:,} ids match no image, and {unscored_count:,} have no score."]
    ambiguous_count = np.count_nonzero(row_indices == AMBIGUOUS)
    if ambiguous_count > 0:
        notes.append(f"{ambiguous_count:,} ids fit several images, and are left out.")
    changed_count = _count_changed_images(table.rows.filter(is_usable), images.take(scored_indices))
    if changed_count > 0:
        notes.append(f"{changed_count:,} scores are of files with other bytes than the run's images of the same id.")
    return ExternalScores(values, (*notes, *table.notes), table.training_digest)


def _match_rows(rows: pa.Table, images: pa.Table) -> np.ndarray:
    """Match by data set and id. Under another data set's name, a row matches only the very same file."""
    row_indices = match_ids(rows["id"], images, rows["dataset"])
    known_datasets = pa.array(["", *images["dataset"].unique().to_pylist()])
    is_of_other_dataset = ~np.asarray(pc.is_in(rows["dataset"], known_datasets))
    if is_of_other_dataset.any():
        row_indices[is_of_other_dataset] = _match_same_files(rows.filter(is_of_other_dataset), images)
    return row_indices


def _match_same_files(rows: pa.Table, images: pa.Table) -> np.ndarray:
    """Match by `uri`, or else by `image_digest` together with the id."""
    uri_matches = look_up_keys(rows["uri"], images["uri"])
    if "image_digest" not in images.column_names:
        return uri_matches
    row_keys = pc.binary_join_element_wise(rows["image_digest"], rows["id"], "/")
    image_keys = pc.binary_join_element_wise(images["image_digest"], images["sample_id"], "/")
    return np.where(uri_matches >= 0, uri_matches, look_up_keys(row_keys, image_keys))


def _count_changed_images(rows: pa.Table, images: pa.Table) -> int:
    """Return how many of `rows` have another `image_digest` than the image that each matches."""
    if "image_digest" not in images.column_names:
        return 0
    has_digest = pc.not_equal(rows["image_digest"], "")
    is_different = pc.not_equal(rows["image_digest"], images["image_digest"])
    return pc.sum(pc.and_(has_digest, is_different), min_count=0).as_py()


def _describe_mismatch(table: ScoreTable, row_indices: np.ndarray, images: pa.Table) -> str:
    """Return the likely reason that no row of `table` matches an image."""
    is_ambiguous = row_indices == AMBIGUOUS
    if is_ambiguous.any():
        ambiguous_id = table.rows["id"][np.argmax(is_ambiguous)]
        return f"ids like {ambiguous_id} fit several images; add their directories, or a column `dataset`"
    dataset = table.rows["dataset"][0].as_py()
    run_datasets = images["dataset"].unique().to_pylist()
    if dataset and dataset not in run_datasets:
        return (
            f"it has the data set {dataset}, the run {', '.join(run_datasets)}. If they are the same images, name "
            f"them alike (score {run_datasets[0]}=INPUT) or remove the column `dataset`"
        )
    first_id = shorten_text(str(table.rows["id"][0]))
    return f"it has ids like {first_id}, the run {images['sample_id'][0]}"
