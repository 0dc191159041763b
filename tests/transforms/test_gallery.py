import numpy as np
import pytest

from faceworth import FaceworthError
from faceworth.runners.errors import unwrap_worker_errors
from faceworth.schemas.stages import GalleryRun
from faceworth.scoring.image_rows import ImageRows
from faceworth.storage.gallery import GalleryStore
from faceworth.storage.work_directory import open_work_directory
from faceworth.transforms import EmbedFaces, GatherReferences
from tests.helpers import make_embedding_rows
from tests.transforms.helpers import apply_transform, open_embeddings_job, run_stages


def test_gallery_has_the_usable_references_in_input_order(tmp_path, small_partitions):
    rows = make_embedding_rows(reference_count=2)
    rows[8]["embedding_a"] = rows[8]["embedding_b"] = None
    with open_embeddings_job(rows, tmp_path) as job:
        (run,) = apply_transform(GatherReferences(), run_stages(job, EmbedFaces))
    expected = [row for row in rows if row["role"] == "reference" and row["embedding_a"]]
    references = ImageRows.concatenate(list(GalleryStore(open_work_directory(job)).iter_references()))
    assert (type(run), run.dimensions) == (GalleryRun, {"a": 24, "b": 16})
    assert references.table["sample_id"].to_pylist() == [r["sample_id"] for r in expected]
    vectors = [row["embedding_b"] / np.linalg.norm(row["embedding_b"]) for row in expected]
    np.testing.assert_allclose(references.embeddings[:, 24:], vectors, atol=1e-6)


def test_one_subject_with_a_usable_reference_is_an_error(tmp_path):
    rows = make_embedding_rows(subject_count=2)
    rows[0]["embedding_a"] = rows[0]["embedding_b"] = None
    with (
        pytest.raises(FaceworthError, match="usable reference"),
        unwrap_worker_errors(),
        open_embeddings_job(rows, tmp_path) as job,
    ):
        run_stages(job, GatherReferences)
