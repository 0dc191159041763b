"""Sampling the images of an evaluation, and scoring their mated (genuine) and non-mated (impostor) pairs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation.external_scores import ExternalScores
from faceworth.storage.labels import find_variants, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects

_MAX_PROBES = 20_000
_MAX_PROBES_PER_SUBJECT = 250
_MAX_SAMPLED_PROBES_PER_SUBJECT = 40  # In a large run, so that the sample has more subjects
_MAX_REFERENCES_PER_SUBJECT = 20
_MAX_NON_MATED_IMAGES = 1_500  # On either side of the non-mated pairs


@dataclass(frozen=True)
class ImageSample:
    """Both tables are sorted by `_subject`."""

    probes: pa.Table
    references: pa.Table
    notes: list[str]  # How the sample was drawn


@dataclass(frozen=True)
class ScoredPairs:
    scores: np.ndarray
    left_indices: np.ndarray
    right_indices: np.ndarray


def sample_images(
    reader: RunReader, columns: list[str], external: Mapping[str, ExternalScores], split: str | None, seed: int
) -> ImageSample:
    """Return `columns` of the labelled probes in `split` that every `external` file scores, and of their references."""

    def is_eligible_probe(labels: pa.Table) -> np.ndarray:
        mask = (
            np.asarray(labels["label"].is_valid())
            & ~find_variants(labels)
            & (has_value(labels, "split", split) if split else True)
        )
        rows = labels["_row"].to_numpy()
        return mask & ~np.any([np.isnan(scores.values[rows]) for scores in external.values()], axis=0)

    labelled_count = reader.run.labelled_count - reader.run.variant_count
    probes, eligible_count = reader.sample_subjects(
        ["label", "split", *reader.run.variant_columns, *columns],
        is_eligible_probe,
        max_rows=_MAX_PROBES,
        max_per_subject=_MAX_PROBES_PER_SUBJECT if labelled_count <= _MAX_PROBES else _MAX_SAMPLED_PROBES_PER_SUBJECT,
        seed=seed,
    )
    subjects, is_sampled = np.unique(probes["_subject"].to_numpy()), len(probes) < eligible_count

    def is_eligible_reference(labels: pa.Table) -> np.ndarray:
        mask = has_value(labels, "role", "reference") & has_value(labels, "status", "ok")
        if is_sampled or split or external:
            mask[mask] = np.isin(hash_subjects(labels.filter(mask), seed), subjects)
        return mask

    references, _ = reader.sample_subjects(
        ["role", "status", *columns],
        is_eligible_reference,
        max_rows=2 * _MAX_PROBES,
        max_per_subject=_MAX_REFERENCES_PER_SUBJECT,
        seed=seed,
    )

    notes = [
        f"{name}: {scores.unmatched_count:,} ids match no image, and {scores.unscored_count:,} have no score."
        for name, scores in external.items()
    ]
    if eligible_count < labelled_count:
        conditions = [f"are in the {split} split"] * bool(split) + ["have a score from every algorithm"] * bool(
            external
        )
        notes.append(
            f"{eligible_count:,} of {labelled_count:,} labelled probes {' and '.join(conditions)}; "
            "all qualities are evaluated on those."
        )
    if is_sampled:
        notes.append(
            f"Evaluated on a sample (seed {seed}) of {len(subjects):,} subjects "
            f"with {len(probes):,} of {eligible_count:,} probes."
        )
    if max(len(probes), len(references)) > _MAX_NON_MATED_IMAGES:
        notes.append(f"Non-mated pairs come from a seeded sample of {_MAX_NON_MATED_IMAGES:,} images on either side.")
    return ImageSample(probes, references, notes)


def score_pairs(
    embeddings: np.ndarray, subjects: np.ndarray, left: np.ndarray, right: np.ndarray, seed: int
) -> tuple[ScoredPairs, ScoredPairs]:
    """Return all mated pairs and a seeded sample of non-mated pairs of the images `left` and `right`.

    Both are indices into `embeddings` and `subjects`, sorted by subject. Each unordered pair occurs once.
    """
    left_subjects = np.unique(subjects[left])

    def group_by_subject(indices: np.ndarray) -> Iterator[np.ndarray]:
        starts, stops = (np.searchsorted(subjects[indices], left_subjects, side) for side in ("left", "right"))
        return (indices[start:stop] for start, stop in zip(starts, stops, strict=True))

    mated_groups = list(zip(group_by_subject(left), group_by_subject(right), strict=True))
    left, right = (np.random.default_rng(seed).permutation(side)[:_MAX_NON_MATED_IMAGES] for side in (left, right))
    return (
        _score_groups(embeddings, subjects, mated_groups, mated=True),
        _score_groups(embeddings, subjects, [(left, right)], mated=False),
    )


def _score_groups(
    embeddings: np.ndarray, subjects: np.ndarray, groups: list[tuple[np.ndarray, np.ndarray]], *, mated: bool
) -> ScoredPairs:
    chunks = [(np.zeros(0, np.float32), np.zeros(0, int), np.zeros(0, int))]
    for left, right in groups:
        right = right[embeddings[right].any(axis=1)]
        rows, columns = np.nonzero((left[:, None] < right) & ((subjects[left][:, None] == subjects[right]) == mated))
        chunks.append(((embeddings[left] @ embeddings[right].T)[rows, columns], left[rows], right[columns]))
    return ScoredPairs(*map(np.concatenate, zip(*chunks, strict=True)))
