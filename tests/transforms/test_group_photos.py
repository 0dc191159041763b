import numpy as np
import pytest

from faceworth.transforms.group_photos import select_replacements


@pytest.mark.parametrize(
    ("similarities", "primary_similarity", "mate_count", "expected"),
    [
        ([0.1, 0.4], 0.0, 5, [1]),
        ([0.1, 0.4], 0.0, 1, []),  # One unconfirmed image is too little evidence for a weak match.
        ([0.8, 0.4], 0.0, 1, [0]),
        ([0.6, 0.4], 0.4, 5, []),
        ([0.1, 0.2], -0.3, 5, []),
    ],
)
def test_other_face_is_selected_only_if_it_clearly_matches(similarities, primary_similarity, mate_count, expected):
    selected = select_replacements(
        np.zeros(2, int), np.array(similarities), np.full(2, primary_similarity), np.full(2, mate_count)
    )
    assert selected.tolist() == expected
