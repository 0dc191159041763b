"""Fixed lists of pairs, matched to a run's rows: a user's list, or those of an InsightFace .bin input."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.evaluation.image_ids import AMBIGUOUS, match_ids, read_image_ids
from faceworth.evaluation.pair_lists import read_pair_list
from faceworth.readers.pair_set import MATED_COLUMN, read_pair_set
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.storage.run_reader import RunReader


@dataclass(frozen=True)
class PairProtocol:
    """A list of pairs of a run's images."""

    rows: np.ndarray  # (pairs, 2): indices of the run's rows, or negative for an image that it lacks
    is_mated: np.ndarray
    notes: tuple[str, ...] = ()


def load_protocol(reader: RunReader, path: PathLike | None) -> PairProtocol | None:
    """Return the list at `path`, or else the pairs of the run's .bin inputs, if it has any. Raises FaceworthError."""
    if path:
        return read_protocol(filesystem.normalize_path(path), read_image_ids(reader, "subject"))
    paths = {source["dataset"]: source["path"] for source in reader.run.inputs if source["kind"] == "pairs"}
    return _load_input_protocol(reader, paths) if paths else None


def read_protocol(path: str, images: pa.Table) -> PairProtocol:
    """Read a list of pairs. `images` has the run's dataset, sample_id, uri and subject. Raises FaceworthError."""
    pairs = read_pair_list(path)
    ids = pa.chunked_array([[name for pair in pairs for name in (pair.left, pair.right)]])
    datasets = pa.chunked_array([[pair.dataset for pair in pairs for _ in range(2)]])
    rows = match_ids(ids, images, datasets).reshape(-1, 2)
    is_matched = (rows >= 0).all(axis=1)
    if not is_matched.any() and (rows == AMBIGUOUS).any():
        example = ids[np.argmax(rows == AMBIGUOUS)]
        raise FaceworthError(
            f"{path}: ids like {example} fit several images; begin each with its data set or directory"
        )
    if not is_matched.any():
        raise FaceworthError(
            f"{path} has no pair of the run's images: it has ids like {str(ids[0])[:200]}, "
            f"the run {images['sample_id'][0]}"
        )
    has_subjects = images["subject"].take(rows[rows >= 0]).null_count == 0
    has_same_subject = _compare_subjects(images, rows)
    if pairs[0].is_mated is None:
        if not has_subjects:
            raise FaceworthError(f"{path} needs a column `mated`, because the run's images have no subjects")
        return PairProtocol(rows, has_same_subject, ("The list has no column `mated`, so the run's subjects decide.",))
    is_mated = np.array([pair.is_mated for pair in pairs], bool)
    conflict_count = np.count_nonzero(is_matched & (is_mated != has_same_subject))
    if has_subjects and conflict_count:
        note = f"For {conflict_count:,} of its pairs, the run's subjects contradict the list, which is followed."
        return PairProtocol(rows, is_mated, (note,))
    return PairProtocol(rows, is_mated)


def _load_input_protocol(reader: RunReader, paths: dict[str, str]) -> PairProtocol:
    """Return the pairs of .bin files, which are their consecutive images. `paths` has each data set's file."""
    has_flags = MATED_COLUMN in next(reader.iter_tables()).column_names
    images = read_image_ids(reader, "subject", MATED_COLUMN) if has_flags else read_image_ids(reader, "subject")
    is_listed = pc.and_(pc.is_in(images["dataset"], pa.array(paths)), pc.utf8_is_digit(images["sample_id"]))
    rows = np.flatnonzero(is_listed).reshape(-1, 2)
    if has_flags:
        return PairProtocol(rows, images[MATED_COLUMN].take(rows[:, 0]).cast(pa.bool_()).to_numpy())
    # Runs of formats 1 and 2 do not store the flags.
    if all(map(filesystem.is_file, paths.values())):
        pair_sets = [read_pair_set(path) for path in paths.values()]
        uris = [uri for table, _ in pair_sets for uri in table["uri"].to_pylist()]
        if uris == images["uri"].take(rows.ravel()).to_pylist():
            return PairProtocol(rows, np.concatenate([is_mated for _, is_mated in pair_sets]))
    note = (
        "The .bin input has moved or changed, so a pair counts as mated if any mated pairs connect its images; "
        "rerun on the file to follow its own flags."
    )
    return PairProtocol(rows, _compare_subjects(images, rows), (note,))


def _compare_subjects(images: pa.Table, rows: np.ndarray) -> np.ndarray:
    """Return whether both images of each pair have the same data set and subject."""
    left = images.take(np.maximum(rows[:, 0], 0))
    right = images.take(np.maximum(rows[:, 1], 0))
    is_equal = pc.and_(pc.equal(left["dataset"], right["dataset"]), pc.equal(left["subject"], right["subject"]))
    return np.asarray(is_equal.fill_null(False))
