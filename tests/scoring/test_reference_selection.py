import math

import numpy as np
import pytest

from faceworth.scoring.reference_selection import select_references


def select_naively(rows, penalties, similarities, is_eligible, is_portrait, max_count):
    best = max((similarities[row] for row in rows if not math.isnan(similarities[row])), default=math.nan)
    eligible = [row for row in rows if is_eligible[row]]
    matching = [row for row in eligible if not similarities[row] < max(0.7 * best, min(best, 0.4))]
    count = max(min(max_count, len(rows) // 3), 1) if matching else 1
    selected = sorted(matching or eligible, key=lambda row: (penalties[row], row))[:count]
    return [row for row in selected if is_portrait[row] or not is_portrait[selected[0]]]


@pytest.mark.parametrize("seed", range(10))
def test_selection_equals_a_naive_one(seed):
    random = np.random.default_rng(seed)
    subjects = random.geometric(0.06, 200)
    is_eligible = random.random(200) < 0.6
    is_portrait = random.random(200) < 0.8
    max_count = 1 + seed % 4
    penalties = random.integers(0, 6, 200).astype(float)  # With ties
    similarities = np.where(random.random(200) < 0.1, np.nan, random.uniform(-0.3, 1.2, 200))
    is_selected = select_references(
        max_count,
        subject_indices=subjects,
        penalties=penalties,
        similarities=similarities,
        is_portrait=is_portrait,
        is_usable=np.ones(200, bool),
        is_eligible=is_eligible,
    )
    for subject in set(subjects):
        rows = np.flatnonzero(subjects == subject)
        expected = select_naively(rows, penalties, similarities, is_eligible, is_portrait, max_count)
        assert rows[is_selected[rows]].tolist() == sorted(expected)
