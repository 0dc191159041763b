"""Resampling on any torch device, for a GPU on which Triton cannot run."""

from itertools import product

import torch

from faceworth.imaging.pyramid import HEIGHT, OFFSET, WIDTH


def resample_with_torch(
    pixels: torch.Tensor, levels: torch.Tensor, transforms: torch.Tensor, side: int
) -> torch.Tensor:
    """Resample with torch's operators, bilinearly and with black outside the image. It is a Resampler."""
    indices = torch.arange(side, dtype=torch.float32, device=pixels.device)
    # Each is (x and y, images, 1, 1).
    column_steps, row_steps, shifts = transforms.float().permute(2, 1, 0)[..., None, None]
    x, y = column_steps * indices + (row_steps * indices[:, None] + shifts)
    offsets = levels[:, OFFSET, None, None]
    widths = levels[:, WIDTH, None, None]
    heights = levels[:, HEIGHT, None, None]
    rgb_at_byte = pixels.unfold(0, 3, 1)
    total = x.new_zeros(*x.shape, 3)
    for tap_x, tap_y in product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
        is_inside = (tap_x >= 0) & (tap_x < widths) & (tap_y >= 0) & (tap_y < heights)
        x_weights = 1 - (x - tap_x).abs()
        y_weights = 1 - (y - tap_y).abs()
        weights = torch.where(is_inside, x_weights * y_weights, 0)
        byte_indices = offsets + 3 * (tap_y.int() * widths + tap_x.int())
        total += rgb_at_byte[torch.where(is_inside, byte_indices, 0)] * weights[..., None]
    return total.round().to(torch.uint8)
