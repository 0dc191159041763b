"""Deciding each image's flags and role, from the checks within its subject and the search among the others."""

from dataclasses import dataclass, fields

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
    """Judge the images that match another subject. If that is an alias of their own, they are right.

    Such an image is recognisable, so it is expected to match its own subject about as well.

    Args:
        matches: The `row_index` of each image that resembles another subject, and its `matched_key` and `similarity`.
        people: A table in PEOPLE_SCHEMA.
    """
    rows = matches["row_index"].to_numpy()
    matched_keys = matches["matched_key"].to_numpy()
    own_people = find_people(people, images.get_values("subject_key")[rows])["person_key"]
    is_alias = np.asarray(pc.equal(own_people, find_people(people, matched_keys)["person_key"]))
    relative = checks.nearest_similarity[rows] + OUTLIER_THRESHOLD * (1 - matches["similarity"].to_numpy())
    similarities = checks.subject_similarity.copy()
    similarities[rows] = np.where(
        is_alias, np.maximum(similarities[rows], OUTLIER_THRESHOLD), np.minimum(similarities[rows], relative)
    )
    is_matched = np.zeros(len(images), bool)
    is_matched[rows] = True
    is_wrong = (similarities < OUTLIER_THRESHOLD) & (checks.is_subject_confirmed | is_matched)
    is_wrong &= ~find_decided_images(images)
    resembled_keys = np.zeros(len(images), np.uint64)
    resembled_keys[rows] = matched_keys
    return Verdicts(similarities, is_wrong, pa.array(resembled_keys, mask=~(is_wrong & is_matched)))


def assign_roles(
    images: ImageRows, checks: pa.Table, matches: pa.Table, people: pa.Table, model: IdentityModel, options: Options
) -> pa.Table:
    """Return each image's flags, and whether it is a reference.

    Args:
        checks: The fields of IdentityChecks, and the `original_row` of each image, whose check it shares.
    """
    originals = checks["original_row"].to_numpy()
    is_repeat = originals != np.arange(len(images))
    own_checks = IdentityChecks(*(checks[field.name].to_numpy() for field in fields(IdentityChecks)))
    verdicts = apply_matches(images, own_checks, matches, people)
    is_wrong_subject = verdicts.is_wrong_subject
    is_distinct = np.asarray(pc.equal(images.table["status"], "ok")) & ~is_repeat & ~images.get_mask("is_dropped")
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
    is_in_gallery = is_inherited | ((is_given | is_selected) & is_distinct & ~has_inherited)
    is_anchor = images.get_mask("anchor") if options.calibration else is_in_gallery & ~is_wrong_subject

    # Where a subject's images all disagree, nothing tells which one is wrong.
    is_disputed = ~own_checks.is_subject_confirmed & (images.count_in_subject(is_confirmed) > 1)
    is_disputed &= ~find_decided_images(images)
    is_wrong_reference = is_in_gallery & (is_wrong_subject | is_disputed | images.get_mask("is_wrong"))
    has_wrong_reference = images.count_in_subject(is_wrong_reference) > 0
    # A move says that the image shows its subject, which settles a dispute but does not correct a wrong reference.
    has_only_dispute = images.count_in_subject(is_wrong_reference & ~is_disputed) == 0
    has_wrong_reference &= ~images.get_mask("is_kept") & ~(images.get_mask("is_moved") & has_only_dispute)
    has_agreeing_others = images.count_in_subject(own_checks.nearest_similarity > OUTLIER_THRESHOLD) > 1
    is_weak = has_agreeing_others & (is_wrong_subject | (own_checks.nearest_similarity < MIN_REFERENCE_SIMILARITY))
    is_weak &= ~images.get_mask("is_kept")
    is_earlier_given = images.get_mask("was_given")
    origins = np.where(is_given | is_earlier_given, "given", "selected")
    columns = {
        "original_row": originals,
        "subject_similarity": verdicts.subject_similarity[originals],
        "resembled_key": verdicts.resembled_keys.take(originals),
        "reference_origin": pa.array(origins, pa.string(), mask=~(is_given | is_in_gallery)),
        "is_in_gallery": is_in_gallery,
        "is_anchor": is_anchor,
        "is_pooled": is_confirmed & ~is_disputed & ~find_profiles(images.table),
        "is_wrong_reference": is_wrong_reference,
        "has_wrong_reference": has_wrong_reference,
        "wrong_subject": is_wrong_subject[originals] & ~find_decided_images(images),
        "weak_reference": is_weak & (is_given | is_in_gallery),
        "duplicate_image": is_repeat,
    }
    return pa.table(columns)
