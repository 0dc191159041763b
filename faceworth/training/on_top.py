"""Training SER-FIQ's on-top model."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from tqdm.auto import trange

from faceworth.models.on_top import DROPOUT, OnTopModel, scale_inputs

_BATCH_SIZE = 1024


def train_on_top_model(
    embeddings: np.ndarray, subjects: np.ndarray, *, comparator_sha256: str, epochs: int, seed: int
) -> tuple[OnTopModel, float]:
    """Train a classifier of `subjects` (indices from 0). Return the model and its training accuracy."""
    inputs = scale_inputs(embeddings)
    targets = torch.from_numpy(subjects)
    dimension = embeddings.shape[1]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        linears = [nn.Linear(*sizes) for sizes in pairwise((dimension, 128, 512, dimension))]
        hidden = (module for linear in linears for module in (nn.Dropout(DROPOUT), linear, nn.Tanh()))
        network = nn.Sequential(*hidden, nn.Dropout(DROPOUT), nn.Linear(dimension, int(subjects.max()) + 1))
        optimizer = torch.optim.Adam(network.parameters(), 1e-3)
        batch_size = min(_BATCH_SIZE, max(len(inputs) // 8, 16))  # A small set needs several steps an epoch.
        for _ in trange(epochs, desc="Training", unit=" epochs", leave=False, disable=None):
            for rows in torch.randperm(len(inputs)).split(batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
                optimizer.step()
    network.eval().requires_grad_(False)
    predictions = torch.cat([network(rows).argmax(dim=1) for rows in inputs.split(_BATCH_SIZE)])
    model = OnTopModel([(linear.weight.data, linear.bias.data) for linear in linears], comparator_sha256)
    return model, (predictions == targets).float().mean().item()
