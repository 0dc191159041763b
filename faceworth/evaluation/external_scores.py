"""Another FIQA algorithm's quality scores, matched to a run's rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
    values = np.full(len(images), np.nan)
    values[row_indices[is_usable]] = scores[is_usable]
    conflicts = row_indices[is_usable][values[row_indices[is_usable]] != scores[is_usable]]
    if len(conflicts) > 0:
        raise FaceworthError(f"{path} has two different scores for {images['sample_id'][conflicts[0]]}")

    notes = [f"{np.sum(row_indices == UNMATCHED):,} ids match no image, and {np.isnan(scores).sum():,} have no score."]
    if (row_indices == AMBIGUOUS).any():
        notes.append(f"{np.sum(row_indices == AMBIGUOUS):,} ids fit several images, and are left out.")
    changed_count = _count_changed_images(table.rows.filter(is_usable), images.take(row_indices[is_usable]))
    if changed_count:
        notes.append(f"{changed_count:,} scores are of files with other bytes than the run's images of the same id.")
    return ExternalScores(values, (*notes, *table.notes), table.training_digest)


def _match_rows(rows: pa.Table, images: pa.Table) -> np.ndarray:
    """Match by data set and id. Under another data set's name, a row matches only the very same file."""
    row_indices = match_ids(rows["id"], images, rows["dataset"])
    is_of_other_dataset = ~np.asarray(
        pc.is_in(rows["dataset"], pa.array(["", *images["dataset"].unique().to_pylist()]))
    )
    if is_of_other_dataset.any():
        rows = rows.filter(is_of_other_dataset)
        matches = look_up_keys(rows["uri"], images["uri"])
        if "image_digest" in images.column_names:
            copies = look_up_keys(
                pc.binary_join_element_wise(rows["image_digest"], rows["id"], "/"),
                pc.binary_join_element_wise(images["image_digest"], images["sample_id"], "/"),
            )
            matches = np.where(matches >= 0, matches, copies)
        row_indices[is_of_other_dataset] = matches
    return row_indices


def _count_changed_images(rows: pa.Table, images: pa.Table) -> int:
    """Return how many of `rows` have another `image_digest` than the image that each matches."""
    if "image_digest" not in images.column_names:
        return 0
    is_changed = pc.and_(
        pc.not_equal(rows["image_digest"], images["image_digest"]), pc.not_equal(rows["image_digest"], "")
    )
    return pc.sum(is_changed, min_count=0).as_py()


def _describe_mismatch(table: ScoreTable, row_indices: np.ndarray, images: pa.Table) -> str:
    if (row_indices == AMBIGUOUS).any():
        example = table.rows["id"][np.argmax(row_indices == AMBIGUOUS)]
        return f"ids like {example} fit several images; add their directories, or a column `dataset`"
    dataset = table.rows["dataset"][0].as_py()
    run_datasets = images["dataset"].unique().to_pylist()
    if dataset and dataset not in run_datasets:
        return (
            f"it has the data set {dataset}, the run {', '.join(run_datasets)}. If they are the same images, name "
            f"them alike (score {run_datasets[0]}=INPUT) or remove the column `dataset`"
        )
    return f"it has ids like {str(table.rows['id'][0])[:200]}, the run {images['sample_id'][0]}"
