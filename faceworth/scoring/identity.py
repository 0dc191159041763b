"""Checking that each image shows its subject, from that subject's images alone."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

import numpy as np
import pyarrow as pa

from faceworth.scoring.clusters import Clusters, find_dominant_clusters
from faceworth.scoring.embeddings import compute_group_scores, find_complete_rows, sum_by_group
from faceworth.scoring.expectation import OUTLIER_THRESHOLD, Expectation, QualityCurve
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.portrait import find_profiles
from faceworth.scoring.similarity import NormalizedSimilarity
from faceworth.scoring.sketches import Sketcher

MAX_SAMPLED_IMAGES = 8192  # To fit a model to

_PROFILE_VOTE = 0.4  # Profiles resemble one another whoever they show.
_MIN_CONDITION_VOTE = 0.1  # So do unrecognisable images.
_GIVEN_REFERENCE_VOTE = 1.5  # A given reference decides a tie.
_INHERITED_REFERENCE_VOTE = 1000  # The images of the earlier run have confirmed it.
_FIT_COUNT = 2  # The second fit omits the outliers of the first.


@dataclass(frozen=True)
class IdentityChecks:
    """Each image's check. The similarities are NaN for an image that is not checked, and for a subject's only one."""

    nearest_similarity: np.ndarray  # To its nearest images of the subject's dominant cluster
    subject_similarity: np.ndarray  # That, shifted so that the image's own limit is OUTLIER_THRESHOLD
    is_member: np.ndarray  # Of that cluster
    is_subject_confirmed: np.ndarray  # Whether at least two images of its subject agree

    @classmethod
    def from_table(cls, table: pa.Table) -> "IdentityChecks":
        """Return the checks in a table from `to_table`, which may have further columns."""
        return cls(**{field.name: table[field.name].to_numpy() for field in fields(cls)})

    def to_table(self) -> pa.Table:
        """Return a column for each field."""
        return pa.table({field.name: getattr(self, field.name) for field in fields(self)})

    @property
    def is_outlier(self) -> np.ndarray:
        """Whether the subject's other images agree on a person, and this image shows another."""
        return self.is_subject_confirmed & (self.subject_similarity < OUTLIER_THRESHOLD)

    @property
    def is_unrecognized(self) -> np.ndarray:
        """Whether the subject's dominant cluster does not match this image, which may be only a poor one."""
        return self.is_subject_confirmed & ~self.is_member & (self.nearest_similarity < OUTLIER_THRESHOLD)


@dataclass(frozen=True)
class IdentityModel:
    """What the identity checks know about a run's scores. It is fitted once, to a sample of subjects."""

    dimensions: dict[str, int]  # In the order of concatenation
    similarity: NormalizedSimilarity
    expectation: Expectation
    sketcher: Sketcher

    @classmethod
    def fit(cls, sample: ImageRows, dimensions: Mapping[str, int]) -> "IdentityModel":
        """Fit a model to all images of `sample`, and again without the outliers, which lower the mated scores."""
        sample = sample.take(np.flatnonzero(find_checkable_images(sample, dimensions)))
        is_checked = np.ones(len(sample), bool)
        is_inlier = is_checked
        expectation = Expectation(1.0, [])
        for _ in range(_FIT_COUNT):
            inlier_subjects = sample.subject_indices[is_inlier]
            similarity = NormalizedSimilarity.fit(sample.embeddings[is_inlier], inlier_subjects, dimensions)
            clusters = _cluster_images(sample, is_checked, similarity, expectation)
            expectation = Expectation.fit(sample.table, clusters)
            model = cls(dict(dimensions), similarity, expectation, Sketcher.fit(sample, similarity))
            is_inlier = ~model.check_images(sample, is_checked).is_outlier
        return model

    def check_images(self, images: ImageRows, is_checked: np.ndarray) -> IdentityChecks:
        """Check the images in the mask `is_checked` against one another."""
        clusters = _cluster_images(images, is_checked, self.similarity, self.expectation)
        expected = self.expectation.predict_similarities(images.table)
        best_mates = np.zeros(len(images.subject_keys))  # No image can match better than its mates' quality allows.
        np.maximum.at(best_mates, images.subject_indices[clusters.is_member], expected[clusters.is_member])
        expected = np.minimum(expected, best_mates[images.subject_indices])
        thresholds = self.expectation.compute_thresholds(images.table, expected, clusters.mate_counts)
        similarities = clusters.similarities - thresholds + OUTLIER_THRESHOLD
        agreeing_counts = images.count_in_subject(clusters.is_member | (similarities >= OUTLIER_THRESHOLD))
        has_inherited_reference = images.count_in_subject(is_checked & images.get_mask("is_inherited")) > 0
        # A lone member is compared with the other images, so its value says nothing once one of them agrees with it.
        is_lone_member = clusters.is_member & (images.count_in_subject(clusters.is_member) == 1)
        is_confirmed = (agreeing_counts > 1) | has_inherited_reference
        is_trusted = (is_lone_member & is_confirmed) | images.get_mask("is_inherited")
        similarities[is_trusted] = np.maximum(similarities[is_trusted], OUTLIER_THRESHOLD)
        return IdentityChecks(clusters.similarities, similarities, clusters.is_member, is_confirmed)

    def to_json(self) -> str:
        """Return the model as JSON, which is part of the storage format."""
        return json.dumps(asdict(self), default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, text: str) -> "IdentityModel":
        """Return the model in a text from `to_json`."""
        document = json.loads(text)
        expectation = document["expectation"]
        expectation["curves"] = [QualityCurve(**curve) for curve in expectation["curves"]]
        return cls(
            document["dimensions"],
            NormalizedSimilarity(**_restore_arrays(document["similarity"])),
            Expectation(**expectation),
            Sketcher(**_restore_arrays(document["sketcher"])),
        )


def find_checkable_images(images: ImageRows, dimensions: Mapping[str, int]) -> np.ndarray:
    """Return a mask of the images with a subject and every embedding, except for inherited wrong references."""
    mask = np.zeros(len(images), bool)
    mask[find_complete_rows(images.embeddings, dimensions)] = True
    return mask & images.get_mask("has_subject") & ~images.get_mask("is_wrong")


def compute_other_means(images: ImageRows, is_included: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return for each of the included `row_indices` the mean embedding of its subject's other included images."""
    sums = sum_by_group(images.embeddings, images.subject_indices, len(images.subject_keys), is_included)
    other_counts = images.count_in_subject(is_included)[row_indices].astype(np.float32) - 1
    other_sums = sums[images.subject_indices[row_indices]] - images.embeddings[row_indices]
    return other_sums / other_counts[:, None]


def compare_with_other_images(
    images: ImageRows, is_included: np.ndarray, similarity: NormalizedSimilarity
) -> np.ndarray:
    """Return the mean similarity of each included image to its subject's others. It is NaN if there are none."""
    sums = sum_by_group(images.embeddings, images.subject_indices, len(images.subject_keys), is_included)
    counts = images.count_in_subject(is_included)
    totals = compute_group_scores(images.embeddings, sums * similarity.weights, images.subject_indices, is_included)
    other_totals = totals - counts * similarity.offset - similarity.self_similarity
    return other_totals / np.where(counts > 1, counts - 1, np.nan)


def _cluster_images(
    images: ImageRows, is_checked: np.ndarray, similarity: NormalizedSimilarity, expectation: Expectation
) -> Clusters:
    votes = np.maximum(expectation.predict_conditions(images.table), _MIN_CONDITION_VOTE)
    votes[find_profiles(images.table)] *= _PROFILE_VOTE
    votes[images.get_mask("is_reference")] *= _GIVEN_REFERENCE_VOTE
    votes[images.get_mask("is_inherited")] = _INHERITED_REFERENCE_VOTE
    votes[~is_checked] = 0
    return find_dominant_clusters(images.embeddings, images.subject_indices, votes, similarity)


def _restore_arrays(values: dict) -> dict:
    """Return `values` with each list as a float32 array."""
    restored = dict(values)
    for name, value in values.items():
        if isinstance(value, list):
            restored[name] = np.array(value, np.float32)
    return restored
