"""The pairs of a fixed protocol that a run can evaluate. Flags only annotate them, so results stay comparable."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation import selection
from faceworth.evaluation.image_selection import ImageSelection
from faceworth.evaluation.pairs import PairSet, score_listed_pairs
from faceworth.evaluation.persons import ALIAS_COLUMNS, identify_persons, list_alias_links
from faceworth.evaluation.protocols import PairProtocol
from faceworth.evaluation.results import PROTOCOL
from faceworth.evaluation.sources import ExternalScores
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.scoring.groups import find_first_members
from faceworth.storage.labels import find_excluded_rows, has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects, list_digest_columns


@dataclass(frozen=True)
class ProtocolSelection(ImageSelection):
    """The evaluated part of a protocol.

    Attributes:
        subjects: For each image, a number that identifies its subject in the bootstrap.
        mated_pairs: Two indices into `images` in each row.
        non_mated_pairs: As `mated_pairs`.
    """

    subjects: np.ndarray
    mated_pairs: np.ndarray
    non_mated_pairs: np.ndarray

    @property
    def gated_indices(self) -> np.ndarray:
        """The indices of all images."""
        return np.arange(len(self.images))

    def select_qualities(self, qualities: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return the `qualities` that any image has, and no notes. A reference has no utility, for example."""
        if len(self.images) == 0:
            return dict(qualities), []
        return {name: values for name, values in qualities.items() if not np.isnan(values).all()}, []

    def score_pairs(self, reader: RunReader, seed: int) -> Iterator[PairSet]:
        """Yield each comparator's scores of the listed pairs."""
        row_indices = self.images["_row"].to_numpy()
        mated_subjects = self.subjects[self.mated_pairs[:, 0]]
        for comparator in reader.run.comparators:
            embeddings = reader.read_embeddings(comparator, row_indices)
            mated = score_listed_pairs(embeddings, self.mated_pairs)
            non_mated = score_listed_pairs(embeddings, self.non_mated_pairs)
            yield PairSet(PROTOCOL, comparator, mated, non_mated, mated_subjects)


def select_protocol_pairs(
    reader: RunReader,
    protocol: PairProtocol,
    *,
    columns: Sequence[str],
    split: str | None,
    external: Collection[ExternalScores],
    training_digests: Sequence[TrainingDigest],
    seed: int,
) -> ProtocolSelection:
    """Return the pairs whose images are usable, are in `split` and have every score, with the images' `columns`."""
    listed_images = _read_listed_images(reader, protocol, columns)
    masks = _find_pair_exclusions(protocol, listed_images, split, external)
    is_listed = np.ones(len(protocol.rows), bool)
    is_kept, exclusions = selection.apply_exclusions(is_listed, masks, "pair")

    kept_rows = protocol.rows[is_kept]
    images = listed_images.filter(np.isin(listed_images["_row"].to_numpy(), kept_rows))
    pairs = np.searchsorted(images["_row"].to_numpy(), kept_rows)
    is_mated = protocol.is_mated[is_kept]
    mated_pairs = pairs[is_mated]

    notes = [f"{len(pairs):,} of the protocol's {len(is_kept):,} pairs are evaluated; {len(mated_pairs):,} are mated."]
    notes += protocol.notes
    notes += _describe_training_pairs(images, pairs, training_digests)
    reference_pair_count = 0
    if reader.run.has_labels:
        notes += _describe_flagged_pairs(images, pairs, is_mated, seed)
        reference_pair_count = _count_pairs(has_value(images, "role", "reference"), mated_pairs)
    if reference_pair_count > 0:
        notes.append(
            f"{reference_pair_count:,} of its mated pairs include a reference. Utilities are computed from those very "
            "scores, so their rank on this protocol is circular."
        )
    return ProtocolSelection(
        images=images,
        exclusions=exclusions,
        notes=notes,
        reference_pair_count=reference_pair_count,
        subjects=_identify_subjects(images, mated_pairs, seed),
        mated_pairs=mated_pairs,
        non_mated_pairs=pairs[~is_mated],
    )


def _read_listed_images(reader: RunReader, protocol: PairProtocol, columns: Sequence[str]) -> pa.Table:
    """Return the rows that `protocol` names, in the run's order."""
    names = ["dataset", "subject", "status", "error", *columns, *list_digest_columns(reader.run)]
    if reader.run.has_labels:
        names += ["role", "split", *ALIAS_COLUMNS]
    listed_rows = np.unique(protocol.rows)
    tables = []
    for table in reader.iter_tables(names):
        tables.append(table.filter(np.isin(table["_row"], listed_rows)))
    return pa.concat_tables(tables)


def _find_pair_exclusions(
    protocol: PairProtocol, images: pa.Table, split: str | None, external: Collection[ExternalScores]
) -> dict[str, np.ndarray]:
    """Return for each reason a mask of the pairs in which it applies to either image."""
    image_masks = {
        selection.EXCLUDED: find_excluded_rows(images),
        selection.NO_FACE: np.asarray(images["error"].is_valid()),
    }
    if split:
        image_masks[selection.OTHER_SPLIT] = ~has_value(images, "split", split)
    image_masks[selection.NO_SCORE] = selection.find_unscored_rows(images, external)

    row_indices = images["_row"].to_numpy()
    pair_masks: dict[str, np.ndarray] = {selection.NOT_IN_RUN: np.any(protocol.rows < 0, axis=1)}
    for reason, image_mask in image_masks.items():
        is_affected = np.isin(protocol.rows, row_indices[image_mask])
        pair_masks[reason] = np.any(is_affected, axis=1)
    return pair_masks


def _identify_subjects(images: pa.Table, mated_pairs: np.ndarray, seed: int) -> np.ndarray:
    """Return a number for each image's subject. Without subjects, the images that mated pairs connect are one."""
    subjects = hash_subjects(images, seed)
    if images["subject"].null_count > 0 or len(np.unique(subjects)) == 1:
        return find_first_members(len(images), mated_pairs)
    return subjects


def _count_pairs(image_mask: np.ndarray, pairs: np.ndarray) -> int:
    """Return how many of `pairs` include an image of `image_mask`."""
    return int(image_mask[pairs].any(axis=1).sum())


def _describe_training_pairs(images: pa.Table, pairs: np.ndarray, digests: Sequence[TrainingDigest]) -> list[str]:
    """Return a note on the pairs that include a model's training subject, if there are any."""
    is_trained_on = np.zeros(len(images), bool)
    for digest in digests:
        is_trained_on |= digest.find_rows(images)
    if not is_trained_on.any():
        return []
    return [
        f"{_count_pairs(is_trained_on, pairs):,} of its pairs include a subject that a model was trained on. They "
        "stay, as the protocol lists them, so that model's result is optimistic."
    ]


def _describe_flagged_pairs(images: pa.Table, pairs: np.ndarray, is_mated: np.ndarray, seed: int) -> list[str]:
    """Return a note on the pairs that an evaluation on the run's subjects would leave out, if there are any."""
    masks = {}
    for flag in selection.EXCLUDING_FLAGS:
        masks[flag] = has_flag(images, flag)[pairs].any(axis=1)
    subjects = hash_subjects(images, seed)
    persons = identify_persons(subjects, list_alias_links(images, seed))
    left_indices, right_indices = pairs.T
    has_one_person = persons[left_indices] == persons[right_indices]
    has_two_subjects = subjects[left_indices] != subjects[right_indices]
    masks["duplicate_subject"] = ~is_mated & has_one_person & has_two_subjects

    flagged_count = np.any(list(masks.values()), axis=0).sum()
    if flagged_count == 0:
        return []
    counts = ", ".join(f"{mask.sum():,} {flag}" for flag, mask in masks.items() if mask.any())
    return [f"{flagged_count:,} of its pairs are flagged ({counts}). They stay, as the protocol lists them."]
