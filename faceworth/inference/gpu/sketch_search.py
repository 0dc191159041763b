"""The first pass of the search among subjects, on a GPU."""

import numpy as np
import torch

_MAX_TILE_SCORES = 1 << 26  # 256 MiB of device memory


def find_candidates_on_device(
    device: str, queries: np.ndarray, targets: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same pairs as `sketches.find_candidates`. The products are exact, also in TensorFloat-32."""
    query_matrix = torch.tensor(queries, device=device).float()
    target_matrix = torch.tensor(targets, device=device).float()
    limits = torch.tensor(thresholds, device=device)
    queries_per_tile = max(_MAX_TILE_SCORES // max(len(targets), 1), 1)
    pairs = [torch.zeros((0, 2), dtype=torch.int64, device=device)]
    for start in range(0, len(queries), queries_per_tile):
        tile = slice(start, start + queries_per_tile)
        is_candidate = query_matrix[tile] @ target_matrix.T > limits[tile, None]
        tile_pairs = torch.nonzero(is_candidate)
        tile_pairs[:, 0] += start
        pairs.append(tile_pairs)
    query_indices, target_indices = torch.cat(pairs).cpu().numpy().T
    return query_indices, target_indices
