import random

import pytest

from faceworth import FaceworthError
from tests.helpers import SyntheticDataset


def test_allowance_never_exceeds_a_tenth_of_the_images_less_those_removed(tmp_path, small_blocks):
    dataset = SyntheticDataset(tmp_path, subject_count=20, images_per_subject=6)
    dataset.label()
    images = random.Random(0).sample(sorted(dataset.photos.glob("*/[1-5].png")), 13)
    for removed_count, image in enumerate(images[:12], 1):
        image.unlink()
        assert 0 <= dataset.plan().removal_allowance <= 12 - removed_count
    images[12].unlink()
    with pytest.raises(FaceworthError, match="13 of the 120"):
        dataset.plan()


def test_rerun_with_few_changes_reads_no_labels(tmp_path, small_blocks, monkeypatch):
    dataset = SyntheticDataset(tmp_path, subject_count=20, images_per_subject=6)
    dataset.label()
    (dataset.photos / "007/3.png").touch()
    monkeypatch.setattr("faceworth.planning.removal_checks.iter_labels", None)
    assert dataset.plan().removal_allowance >= 6
