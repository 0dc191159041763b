"""The pairs of a fixed protocol that a run can evaluate. Flags only annotate them, so results stay comparable."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation import selection
from faceworth.evaluation.persons import ALIAS_COLUMNS, identify_persons, list_alias_links
from faceworth.evaluation.protocols import PairProtocol
from faceworth.evaluation.sources import ExternalScores
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.scoring.groups import find_first_members
from faceworth.storage.labels import has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects


@dataclass(frozen=True)
class SelectedPairs:
    """The evaluated part of a protocol. A pair is two indices into `images`."""

    images: pa.Table
    subjects: np.ndarray  # Of each image, for the bootstrap
    mated_pairs: np.ndarray
    non_mated_pairs: np.ndarray
    reference_pair_count: int  # The mated pairs that include a reference
    exclusions: Counter[tuple[str, str]]
    notes: list[str]


def select_protocol_pairs(
    reader: RunReader,
    protocol: PairProtocol,
    *,
    columns: Sequence[str],
    split: str | None,
    external: Collection[ExternalScores],
    training_digests: Sequence[TrainingDigest],
    seed: int,
) -> SelectedPairs:
    """Return the pairs whose images have a face, are in `split` and have every score, with the images' `columns`."""
    images = _read_listed_images(reader, protocol, columns)
    rows = images["_row"].to_numpy()
    image_masks = {selection.NO_FACE: np.asarray(images["error"].is_valid())}
    if split:
        image_masks[selection.OTHER_SPLIT] = ~has_value(images, "split", split)
    image_masks[selection.NO_SCORE] = selection.find_unscored_rows(images, external)
    masks: dict[str, np.ndarray] = {selection.NOT_IN_RUN: np.any(protocol.rows < 0, axis=1)}
    for reason, mask in image_masks.items():
        masks[reason] = np.asarray(np.isin(protocol.rows, rows[mask]).any(axis=1))
    is_kept, exclusions = selection.apply_exclusions(np.ones(len(protocol.rows), bool), masks, "pair")

    images = images.filter(np.isin(rows, protocol.rows[is_kept]))
    pairs = np.searchsorted(images["_row"].to_numpy(), protocol.rows[is_kept])
    is_mated = protocol.is_mated[is_kept]
    notes = [f"{len(pairs):,} of the protocol's {len(is_kept):,} pairs are evaluated; {is_mated.sum():,} are mated."]
    notes += protocol.notes
    notes += _describe_training_pairs(images, pairs, training_digests)
    reference_pair_count = 0
    if reader.run.has_labels:
        notes += _describe_flagged_pairs(images, pairs, is_mated, seed)
        reference_pair_count = _count_pairs(has_value(images, "role", "reference"), pairs[is_mated])
    if reference_pair_count:
        notes.append(
            f"{reference_pair_count:,} of its mated pairs include a reference. Utilities are computed from those very "
            "scores, so their rank on this protocol is circular."
        )

    subjects = hash_subjects(images, seed)
    if images["subject"].null_count or len(np.unique(subjects)) == 1:
        subjects = find_first_members(len(images), pairs[is_mated].tolist())  # The images that mated pairs connect
    return SelectedPairs(images, subjects, pairs[is_mated], pairs[~is_mated], reference_pair_count, exclusions, notes)


def _read_listed_images(reader: RunReader, protocol: PairProtocol, columns: Sequence[str]) -> pa.Table:
    names = ["dataset", "subject", "error", *columns]
    if reader.run.has_labels:
        names += ["role", "split", *ALIAS_COLUMNS]
    if reader.run.format_version > 1:
        names.append("image_digest")
    listed_rows = np.unique(protocol.rows)
    return pa.concat_tables(table.filter(np.isin(table["_row"], listed_rows)) for table in reader.iter_tables(names))


def _count_pairs(image_mask: np.ndarray, pairs: np.ndarray) -> int:
    """Return how many of `pairs` include an image of `image_mask`."""
    return int(image_mask[pairs].any(axis=1).sum())


def _describe_training_pairs(images: pa.Table, pairs: np.ndarray, digests: Sequence[TrainingDigest]) -> Iterator[str]:
    is_known = np.zeros(len(images), bool)
    for digest in digests:
        is_known |= digest.find_rows(images)
    if is_known.any():
        yield (
            f"{_count_pairs(is_known, pairs):,} of its pairs include a subject that a model was trained on. They stay, "
            "as the protocol lists them, so that model's result is optimistic."
        )


def _describe_flagged_pairs(images: pa.Table, pairs: np.ndarray, is_mated: np.ndarray, seed: int) -> Iterator[str]:
    masks = {flag: has_flag(images, flag)[pairs].any(axis=1) for flag in selection.EXCLUDING_FLAGS}
    subjects = hash_subjects(images, seed)
    persons = identify_persons(subjects, list_alias_links(images, seed))
    left, right = pairs.T
    masks["duplicate_subject"] = ~is_mated & (persons[left] == persons[right]) & (subjects[left] != subjects[right])
    flagged_count = np.any(list(masks.values()), axis=0).sum()
    if flagged_count:
        counts = ", ".join(f"{mask.sum():,} {flag}" for flag, mask in masks.items() if mask.any())
        yield f"{flagged_count:,} of its pairs are flagged ({counts}). They stay, as the protocol lists them."
