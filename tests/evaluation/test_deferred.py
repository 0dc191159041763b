import numpy as np
import pyarrow as pa
import pytest

from faceworth import FaceworthError
from faceworth.evaluation.deferred import DeferredEvaluation
from faceworth.evaluation.qualities import Evaluator
from faceworth.evaluation.sources import ModelScores
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.storage.run_reader import RunReader
from tests.helpers import label_embeddings, make_embedding_rows

IMAGES_PER_SUBJECT = 8
ROW_COUNT = 12 * IMAGES_PER_SUBJECT
SCORES = np.random.default_rng(0).uniform(0, 100, ROW_COUNT).astype(np.float32)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deferred")
    label_embeddings(make_embedding_rows(images_per_subject=IMAGES_PER_SUBJECT, dimensions=(96, 64)), directory)
    return RunReader.open(directory / "out", "a test")


def test_result_equals_that_of_running_the_model(reader):
    digest = TrainingDigest.from_rows([pa.table({"dataset": ["set"], "subject": ["000"]})])
    deferred = DeferredEvaluation.select(reader, split=None, seed=3, training_digest=digest)
    assert deferred.row_indices.tolist() == list(range(IMAGES_PER_SUBJECT, ROW_COUNT))
    assert deferred.rows["sample_id"][0].as_py() == "001/0"

    shuffled_indices = np.random.default_rng(0).permutation(ROW_COUNT)
    actual = deferred.evaluate("model", shuffled_indices, SCORES[shuffled_indices])
    model = ModelScores(lambda rows: SCORES[rows["_row"].to_numpy()], training_digest=digest)
    expected = Evaluator(reader, models={"model": model}, seed=3).evaluate()
    assert any(entry.quality == "model" for entry in actual.thresholds)
    assert actual.thresholds == expected.thresholds
    assert actual.edc == expected.edc
    assert actual.notes == expected.notes


def test_missing_score_names_its_image(reader):
    deferred = DeferredEvaluation.select(reader, split=None, seed=0)
    with pytest.raises(FaceworthError, match="model has no score for 011/7"):
        deferred.evaluate("model", np.arange(ROW_COUNT - 1), SCORES[:-1])
