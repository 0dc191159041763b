import numpy as np
import pyarrow as pa
import pytest

from faceworth.scoring.embeddings import l2_normalize
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.repeats import find_similar_pairs, select_originals


@pytest.mark.parametrize("image_count", [30, 2500])
def test_near_copies_are_candidates_in_a_subject_of_any_size(image_count):
    random = np.random.default_rng(0)
    embeddings = random.normal(size=(image_count, 256))
    embeddings[-10:] = random.normal(embeddings[:10], 0.1)
    measures = {"yaw": 0.0, "pitch": 0.0, "eye_distance": 40.0, "subject_key": 1}
    images = ImageRows(
        pa.table({name: [value] * image_count for name, value in measures.items()}), l2_normalize(embeddings)
    )
    pairs, _ = find_similar_pairs(images, np.ones(image_count, bool), comparator_count=1)
    assert pairs.tolist() == [[row, image_count - 10 + row] for row in range(10)]


def test_original_is_a_reference_or_else_the_largest_unedited_face_or_else_the_largest_file():
    table = pa.table(
        {
            "box": [[0, 0, 1, height] for height in (100, 50, 50, 100, 100, 99, 100, 100, 100)],
            "is_reference": [False, True] + [False] * 7,
            "face_count": [1] * 9,
            "occlusion": [0.4] * 9,
            "expression": [0.5] * 7 + [1.5, 0.5],
        }
    )
    pairs = np.array([[0, 1], [2, 3], [4, 5], [7, 8]])
    file_sizes = np.array([9, 1, 9, 1, 1, 9, 1, 9, 1])
    originals = select_originals(ImageRows(table, np.zeros((9, 1))), pairs, file_sizes)
    assert originals.tolist() == [1, 1, 3, 3, 5, 5, 6, 8, 8]
