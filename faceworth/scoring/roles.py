"""Deciding each image's flags and role, from the checks within its subject and the search among the others."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.options import Options
from faceworth.scoring.expectation import OUTLIER_THRESHOLD
from faceworth.scoring.groups import find_people
from faceworth.scoring.identity import IdentityChecks, IdentityModel, compare_with_other_images, find_checkable_images
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.portrait import compute_portrait_penalty, find_portraits, find_profiles
from faceworth.scoring.reference_selection import MIN_REFERENCE_SIMILARITY, select_references


@dataclass(frozen=True)
class Verdicts:
    """Each image's check, after the search among the other subjects."""

    subject_similarity: np.ndarray
    is_wrong_subject: np.ndarray
    resembled_keys: pa.Array  # Of the subject that a wrong image shows, or null


def find_decided_images(images: ImageRows) -> np.ndarray:
    """Return a mask of the images whose subject the user has decided, with the correction `keep` or `move`."""
    return images.get_mask("is_kept") | images.get_mask("is_moved")


def apply_matches(images: ImageRows, checks: IdentityChecks, matches: pa.Table, people: pa.Table) -> Verdicts:
    """Return each image's verdict. One that matches an alias of its subject is right, as is one that the user decided.

    An image that matches another subject is recognisable, so it is expected to match its own about as well.

    Args:
        images: All images of some subjects.
        checks: Their checks within their subjects.
        matches: The `row_index` of each image that resembles another subject, and its `matched_key` and `similarity`.
        people: A table in PEOPLE_SCHEMA.
    """
    rows = matches["row_index"].to_numpy()
    matched_keys = matches["matched_key"].to_numpy()
    listed_people = find_people(people, images.get_values("subject_key")[rows])
    matched_people = find_people(people, matched_keys)
    is_alias = np.asarray(pc.equal(listed_people["person_key"], matched_people["person_key"]))
    relative_similarities = checks.nearest_similarity[rows] + OUTLIER_THRESHOLD * (1 - matches["similarity"].to_numpy())
    similarities = checks.subject_similarity.copy()
    raised_similarities = np.maximum(similarities[rows], OUTLIER_THRESHOLD)
    lowered_similarities = np.minimum(similarities[rows], relative_similarities)
    similarities[rows] = np.where(is_alias, raised_similarities, lowered_similarities)
    is_matched = np.zeros(len(images), bool)
    is_matched[rows] = True
    is_wrong = (similarities < OUTLIER_THRESHOLD) & (checks.is_subject_confirmed | is_matched)
    is_wrong &= ~find_decided_images(images)
    resembled_keys = np.zeros(len(images), np.uint64)
    resembled_keys[rows] = matched_keys
    return Verdicts(similarities, is_wrong, pa.array(resembled_keys, mask=~(is_wrong & is_matched)))


def assign_roles(
    images: ImageRows,
    check_table: pa.Table,
    matches: pa.Table,
    people: pa.Table,
    model: IdentityModel,
    options: Options,
) -> pa.Table:
    """Return each image's flags, and whether it is a reference.

    Args:
        images: All images of some subjects.
        check_table: Their IdentityChecks, and the `original_row` of each image, whose check it shares.
        matches: As for `apply_matches`.
        people: A table in PEOPLE_SCHEMA.
        model: The run's identity model.
        options: The run's options.
    """
    original_rows = check_table["original_row"].to_numpy()
    is_repeat = original_rows != np.arange(len(images))
    checks = IdentityChecks.from_table(check_table)
    verdicts = apply_matches(images, checks, matches, people)
    is_wrong_subject = verdicts.is_wrong_subject
    is_decided = find_decided_images(images)
    has_face = np.asarray(pc.equal(images.table["status"], "ok"))
    is_distinct = has_face & ~is_repeat & ~images.get_mask("is_dropped")
    is_usable = is_distinct & ~is_wrong_subject
    is_confirmed = is_usable & find_checkable_images(images, model.dimensions)

    is_inherited = images.get_mask("is_inherited")
    has_inherited = images.count_in_subject(is_inherited) > 0
    is_given = images.get_mask("is_reference") & ~is_repeat
    is_eligible = images.get_mask("is_candidate") & is_usable & ~has_inherited
    is_selected = is_eligible
    if is_eligible.any():
        is_selected = select_references(
            options.references_per_subject,
            subject_indices=images.subject_indices,
            penalties=compute_portrait_penalty(images.table),
            similarities=compare_with_other_images(images, is_confirmed, model.similarity),
            is_portrait=find_portraits(images.table),
            is_usable=is_usable,
            is_eligible=is_eligible,
        )
    is_new_in_gallery = (is_given | is_selected) & is_distinct & ~has_inherited
    is_in_gallery = is_inherited | is_new_in_gallery
    is_reference = is_given | is_in_gallery
    is_anchor = images.get_mask("anchor") if options.calibration else is_in_gallery & ~is_wrong_subject
    origins = np.where(is_given | images.get_mask("was_given"), "given", "selected")

    # Where a subject's images all disagree, nothing tells which one is wrong.
    is_disputed = ~checks.is_subject_confirmed & (images.count_in_subject(is_confirmed) > 1) & ~is_decided
    is_wrong_reference = is_in_gallery & (is_wrong_subject | is_disputed | images.get_mask("is_wrong"))
    columns = {
        "original_row": original_rows,
        "subject_similarity": verdicts.subject_similarity[original_rows],
        "resembled_key": verdicts.resembled_keys.take(original_rows),
        "reference_origin": pa.array(origins, pa.string(), mask=~is_reference),
        "is_in_gallery": is_in_gallery,
        "is_anchor": is_anchor,
        "is_pooled": is_confirmed & ~is_disputed & ~find_profiles(images.table),
        "is_wrong_reference": is_wrong_reference,
        "has_wrong_reference": _find_images_with_wrong_reference(images, is_wrong_reference, is_disputed),
        "wrong_subject": is_wrong_subject[original_rows] & ~is_decided,
        "weak_reference": is_reference & _find_weak_images(images, checks, is_wrong_subject),
        "duplicate_image": is_repeat,
    }
    return pa.table(columns)


def _find_images_with_wrong_reference(
    images: ImageRows, is_wrong_reference: np.ndarray, is_disputed: np.ndarray
) -> np.ndarray:
    """Return a mask of the images whose subject has a wrong reference, unless a correction clears that flag.

    A move says that the image shows its subject. That settles a dispute, but not a reference of another person.
    """
    has_wrong_reference = images.count_in_subject(is_wrong_reference) > 0
    has_only_dispute = images.count_in_subject(is_wrong_reference & ~is_disputed) == 0
    is_cleared = images.get_mask("is_kept") | (images.get_mask("is_moved") & has_only_dispute)
    return has_wrong_reference & ~is_cleared


def _find_weak_images(images: ImageRows, checks: IdentityChecks, is_wrong_subject: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose subject's other images match one another and not them."""
    has_agreeing_others = images.count_in_subject(checks.nearest_similarity > OUTLIER_THRESHOLD) > 1
    is_mismatched = is_wrong_subject | (checks.nearest_similarity < MIN_REFERENCE_SIMILARITY)
    return has_agreeing_others & is_mismatched & ~find_decided_images(images)
