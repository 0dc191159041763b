"""Errors that the options of models cause before any inference."""

import pytest
import torch

from faceworth import FaceworthError
from faceworth.models.on_top import OnTopModel
from tests.helpers import make_embedding_rows, write_parquet


def write_on_top_model(path, dimension):
    """Write a model as `train-on-top` does for given embeddings, without the hash of a comparator."""
    shapes = [(128, dimension), (512, 128), (dimension, 512)]
    layers = [(torch.zeros(shape), torch.zeros(shape[0])) for shape in shapes]
    with path.open("wb") as file:
        OnTopModel(layers, comparator_sha256="").save(file)
    return path


@pytest.mark.parametrize(("name", "dimension"), [("tiny", 64), ("hog", 7 * 7 * 36), ("lbp", 5 * 5 * 59)])
def test_dry_run_rejects_an_on_top_model_of_another_dimension(dataset, name, dimension):
    comparators = {"tiny": dataset.network, "hog": "", "lbp": ""}
    path = dataset.directory / "on_top.npz"
    dataset.plan(comparators=comparators, on_top={name: write_on_top_model(path, dimension)})
    with pytest.raises(FaceworthError, match=f"--on-top {name} expects 24 dimensions, not {dimension}"):
        dataset.plan(comparators=comparators, on_top={name: write_on_top_model(path, 24)})


def test_dry_run_rejects_an_on_top_model_for_given_embeddings_of_another_dimension(dataset):
    manifest = write_parquet(make_embedding_rows(dimensions=(24, 16)), dataset.directory / "set.parquet")
    model = write_on_top_model(dataset.directory / "on_top.npz", 24)
    options = {"comparators": [], "references": []}
    dataset.plan(manifest, on_top={"a": model}, **options)
    with pytest.raises(FaceworthError, match="--on-top b expects 24 dimensions, not 16"):
        dataset.plan(manifest, on_top={"b": model}, **options)
