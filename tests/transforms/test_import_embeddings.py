import numpy as np

from faceworth.readers.inputs import split_inputs
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.given_embeddings import get_given_table_names
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.import_embeddings import ImportEmbeddings
from tests.helpers import make_embedding_rows
from tests.transforms.helpers import apply_transform, open_embeddings_job


def test_embeddings_are_stored_normalised_and_not_among_the_samples(tmp_path, small_partitions):
    rows = make_embedding_rows()
    with open_embeddings_job(rows, tmp_path) as job:
        partitions = sorted(apply_transform(ImportEmbeddings(job), *split_inputs(job)), key=lambda item: item.name)
    store = EmbeddingStore(job.output_directory, get_given_table_names(job))
    actual = np.vstack([store.read_partition_embeddings(partition, {"b": 16})[0] for partition in partitions])
    expected = np.array([row["embedding_b"] for row in rows])
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)
    columns = open_work_directory(job).read_table(WorkFile.SAMPLES, partitions[0].name).column_names
    assert "sample_id" in columns and not any("embedding" in name for name in columns)
