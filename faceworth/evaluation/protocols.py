"""Fixed lists of pairs, matched to a run's rows: a user's list, or those of an InsightFace .bin input."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.evaluation.id_tables import shorten_text
from faceworth.evaluation.image_ids import AMBIGUOUS, match_ids, read_image_ids
from faceworth.evaluation.pair_lists import ListedPair, read_pair_list
from faceworth.readers.formats.pair_set import MATED_COLUMN, read_pair_set
from faceworth.readers.registry import get_reader_type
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
    paths = {source.dataset: source.path for source in reader.run.sources if get_reader_type(source).has_pairs}
    if not paths:
        return None
    return _load_input_protocol(reader, paths)


def read_protocol(path: str, images: pa.Table) -> PairProtocol:
    """Read a list of pairs. `images` has the run's dataset, sample_id, uri and subject. Raises FaceworthError."""
    pairs = read_pair_list(path)
    rows = _match_pairs(path, pairs, images)
    has_subjects = images["subject"].take(rows[rows >= 0]).null_count == 0
    has_same_subject = _compare_subjects(images, rows)
    if pairs[0].is_mated is None:
        if not has_subjects:
            raise FaceworthError(f"{path} needs a column `mated`, because the run's images have no subjects")
        return PairProtocol(rows, has_same_subject, ("The list has no column `mated`, so the run's subjects decide.",))
    is_mated = np.array([pair.is_mated for pair in pairs], bool)
    is_matched = (rows >= 0).all(axis=1)
    conflict_count = np.count_nonzero(is_matched & (is_mated != has_same_subject))
    if has_subjects and conflict_count > 0:
        note = f"For {conflict_count:,} of its pairs, the run's subjects contradict the list, which is followed."
        return PairProtocol(rows, is_mated, (note,))
    return PairProtocol(rows, is_mated)


def _match_pairs(path: str, pairs: list[ListedPair], images: pa.Table) -> np.ndarray:
    """Return two results of `match_ids` for each pair. Raises FaceworthError if no pair has both of its images."""
    ids = []
    datasets = []
    for pair in pairs:
        ids += [pair.left, pair.right]
        datasets += [pair.dataset, pair.dataset]
    rows = match_ids(pa.chunked_array([ids]), images, pa.chunked_array([datasets])).reshape(-1, 2)
    is_matched = (rows >= 0).all(axis=1)
    if is_matched.any():
        return rows
    if AMBIGUOUS in rows:
        ambiguous_id = ids[np.argmax(rows == AMBIGUOUS)]
        raise FaceworthError(
            f"{path}: ids like {ambiguous_id} fit several images; begin each with its data set or directory"
        )
    raise FaceworthError(
        f"{path} has no pair of the run's images: it has ids like {shorten_text(ids[0])}, "
        f"the run {images['sample_id'][0]}"
    )


def _load_input_protocol(reader: RunReader, paths: dict[str, str]) -> PairProtocol:
    """Return the pairs of .bin files, which are their consecutive images. `paths` has each data set's file."""
    first_table = next(reader.iter_tables())
    has_flags = MATED_COLUMN in first_table.column_names  # Runs of formats 1 and 2 do not store them.
    columns = ["subject", MATED_COLUMN] if has_flags else ["subject"]
    images = read_image_ids(reader, *columns)
    is_of_pair_set = pc.is_in(images["dataset"], pa.array(list(paths)))
    is_original = pc.utf8_is_digit(images["sample_id"])  # A variant's id has a suffix.
    rows = np.flatnonzero(pc.and_(is_of_pair_set, is_original)).reshape(-1, 2)
    if has_flags:
        stored_flags = images[MATED_COLUMN].take(rows[:, 0])
        return PairProtocol(rows, stored_flags.cast(pa.bool_()).to_numpy())

    uris = images["uri"].take(rows.ravel()).to_pylist()
    is_mated = _read_input_flags(list(paths.values()), uris)
    if is_mated is not None:
        return PairProtocol(rows, is_mated)
    note = (
        "The .bin input has moved or changed, so a pair counts as mated if any mated pairs connect its images; "
        "rerun on the file to follow its own flags."
    )
    return PairProtocol(rows, _compare_subjects(images, rows), (note,))


def _read_input_flags(paths: list[str], expected_uris: list[str]) -> np.ndarray | None:
    """Return whether each pair of some .bin files is mated, or None unless their images are `expected_uris`."""
    uris = []
    flags = []
    for path in paths:
        if not filesystem.is_file(path):
            return None
        images, is_mated = read_pair_set(path)
        uris += images["uri"].to_pylist()
        flags.append(is_mated)
    if uris != expected_uris:
        return None
    return np.concatenate(flags)


def _compare_subjects(images: pa.Table, rows: np.ndarray) -> np.ndarray:
    """Return whether both images of each pair have the same data set and subject."""
    valid_rows = np.maximum(rows, 0)  # A pair with an unmatched id is left out, so its result does not matter.
    left = images.take(valid_rows[:, 0])
    right = images.take(valid_rows[:, 1])
    has_same_dataset = pc.equal(left["dataset"], right["dataset"])
    has_same_name = pc.equal(left["subject"], right["subject"])
    return np.asarray(pc.and_(has_same_dataset, has_same_name).fill_null(False))
