"""Resampling on any torch device, for a GPU on which Triton cannot run."""

from itertools import product

import torch

from faceworth.imaging.pyramid import HEIGHT, OFFSET, WIDTH


def resample_with_torch(
    pixels: torch.Tensor, levels: torch.Tensor, transforms: torch.Tensor, side: int
) -> torch.Tensor:
    """A Resampler."""
    indices = torch.arange(side, dtype=torch.float32, device=pixels.device)
    column_steps, row_steps, shifts = transforms.float().permute(2, 1, 0)[..., None, None]
    x, y = column_steps * indices + (row_steps * indices[:, None] + shifts)
    offsets, widths, heights = (levels[:, field, None, None] for field in (OFFSET, WIDTH, HEIGHT))
    triples, total = pixels.unfold(0, 3, 1), x.new_zeros(*x.shape, 3)
    for tap_x, tap_y in product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
        mask = (tap_x >= 0) & (tap_x < widths) & (tap_y >= 0) & (tap_y < heights)
        weights = torch.where(mask, (1 - (x - tap_x).abs()) * (1 - (y - tap_y).abs()), 0)
        total += triples[torch.where(mask, offsets + 3 * (tap_y.int() * widths + tap_x.int()), 0)] * weights[..., None]
    return total.round().to(torch.uint8)
