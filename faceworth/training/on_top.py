"""Training SER-FIQ's on-top model."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from tqdm.auto import trange

from faceworth.models.on_top import DROPOUT, OnTopModel, scale_inputs

_HIDDEN_SIZES = (128, 512)  # As in the paper
_LEARNING_RATE = 1e-3  # Adam's usual value
_MAX_BATCH_SIZE = 1024  # Bounds the memory of the class scores.
_MIN_BATCH_SIZE = 16  # The gradients of a smaller batch are mostly dropout noise.
_MIN_STEPS_PER_EPOCH = 8  # With fewer, a small set would not converge in the default number of epochs.


def train_on_top_model(
    embeddings: np.ndarray, subjects: np.ndarray, *, comparator_sha256: str, epochs: int, seed: int
) -> tuple[OnTopModel, float]:
    """Train a classifier of `subjects`, which are indices from 0. Return the model and its training accuracy."""
    inputs = scale_inputs(embeddings)
    targets = torch.from_numpy(subjects)
    dimension = embeddings.shape[1]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layer_sizes = pairwise([dimension, *_HIDDEN_SIZES, dimension])
        hidden_layers = [nn.Linear(input_size, output_size) for input_size, output_size in layer_sizes]
        classifier = _build_classifier(hidden_layers, class_count=int(subjects.max()) + 1)
        _fit_classifier(classifier, inputs, targets, epochs)
    parameters = [(layer.weight.data, layer.bias.data) for layer in hidden_layers]
    return OnTopModel(parameters, comparator_sha256), _compute_accuracy(classifier, inputs, targets)


def _build_classifier(hidden_layers: list[nn.Linear], class_count: int) -> nn.Sequential:
    classifier = nn.Sequential()
    for layer in hidden_layers:
        classifier.extend([nn.Dropout(DROPOUT), layer, nn.Tanh()])
    classifier.append(nn.Dropout(DROPOUT))
    classifier.append(nn.Linear(hidden_layers[-1].out_features, class_count))
    return classifier


def _fit_classifier(classifier: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(classifier.parameters(), _LEARNING_RATE)
    batch_size = int(np.clip(len(inputs) // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    for _ in trange(epochs, desc="Training", unit=" epochs", leave=False, disable=None):
        for rows in torch.randperm(len(inputs)).split(batch_size):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(classifier(inputs[rows]), targets[rows])
            loss.backward()
            optimizer.step()


@torch.no_grad()
def _compute_accuracy(classifier: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the fraction of `inputs` that `classifier` assigns to their targets, without dropout."""
    classifier.eval()
    predictions = [classifier(batch).argmax(dim=1) for batch in inputs.split(_MAX_BATCH_SIZE)]
    is_correct = torch.cat(predictions) == targets
    return is_correct.float().mean().item()
