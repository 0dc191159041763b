"""Triton kernels. Each replaces several of torch's passes over device memory with one."""

import math

import torch
import triton
import triton.language as tl

from faceworth.imaging.pyramid import LEVEL_FIELDS

_EPILOGUE_BLOCK = 2048  # Values for each program
_MAX_VECTOR_SIZE = 8  # Adjacent channels that a thread loads with one instruction
_RESAMPLING_BLOCK = 256  # Output pixels for each program


def apply_epilogue(values: torch.Tensor, factors: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
    """Return PReLU(values * scale + shift + residual). `factors` has one row each of scales, shifts and slopes."""
    values = values.contiguous(memory_format=torch.channels_last)
    if residual is not None:
        residual = residual.contiguous(memory_format=torch.channels_last)
    result = torch.empty_like(values)
    channel_count = values.shape[1]
    vector_size = math.gcd(channel_count, _MAX_VECTOR_SIZE)
    vector_count = values.numel() // vector_size
    vectors_per_pixel = channel_count // vector_size
    block = _EPILOGUE_BLOCK // vector_size
    grid = (triton.cdiv(values.numel(), _EPILOGUE_BLOCK),)
    _epilogue_kernel[grid](
        values, factors, residual, result, vector_count, vectors_per_pixel, vector_size, block, enable_fp_fusion=True
    )
    return result


@triton.jit(do_not_specialize=["vector_count", "vectors_per_pixel"])  # Each specialisation is compiled at start-up.
def _epilogue_kernel(
    values: tl.tensor,
    factors: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    vector_count: int,
    vectors_per_pixel: int,
    vector_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    vectors = (tl.program_id(0) * block + tl.arange(0, block))[:, None]
    lanes = tl.arange(0, vector_size)[None, :]
    channel_count = vectors_per_pixel * vector_size
    mask = vectors < vector_count
    offsets = vectors * vector_size + lanes
    # Pointers into the first row of `factors`. The shifts and the slopes follow at multiples of `channel_count`.
    scales = factors + (vectors % vectors_per_pixel) * vector_size + lanes
    total = tl.load(values + offsets, mask).to(tl.float32) * tl.load(scales) + tl.load(scales + channel_count)
    if residual is not None:
        total += tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(result + offsets, tl.where(total < 0, total * tl.load(scales + 2 * channel_count), total), mask)


def resample_with_triton(
    pixels: torch.Tensor, levels: torch.Tensor, transforms: torch.Tensor, side: int
) -> torch.Tensor:
    """Resample in one kernel, bilinearly and with black outside the image. It is a Resampler."""
    squares = pixels.new_empty(len(levels), side, side, 3)
    grid = (triton.cdiv(side * side, _RESAMPLING_BLOCK), len(levels))
    levels = levels.contiguous()
    transforms = transforms.float().contiguous()
    _resampling_kernel[grid](
        pixels, levels, transforms, squares, side, len(LEVEL_FIELDS), _RESAMPLING_BLOCK, enable_fp_fusion=True
    )
    return squares


@triton.jit
def _resampling_kernel(
    pixels: tl.tensor,
    levels: tl.tensor,
    transforms: tl.tensor,
    squares: tl.tensor,
    side: int,
    field_count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    indices = (tl.program_id(0) * block + tl.arange(0, block))[:, None]
    channels = tl.arange(0, 4)[None, :]  # Triton needs a power of two, so a fourth channel is masked.
    level = levels + image * field_count
    transform = transforms + image * 6
    offset = tl.load(level)
    width = tl.load(level + 1)
    height = tl.load(level + 2)
    columns = (indices % side).to(tl.float32)
    rows = (indices // side).to(tl.float32)
    x = tl.load(transform) * columns + tl.load(transform + 1) * rows + tl.load(transform + 2)
    y = tl.load(transform + 3) * columns + tl.load(transform + 4) * rows + tl.load(transform + 5)
    total = tl.zeros((block, 4), tl.float32)
    for tap in tl.static_range(4):
        tap_x = tl.floor(x) + tap % 2
        tap_y = tl.floor(y) + tap // 2
        mask = (tap_x >= 0) & (tap_x < width) & (tap_y >= 0) & (tap_y < height) & (channels < 3)
        values = tl.load(pixels + offset + 3 * (tap_y.to(tl.int32) * width + tap_x.to(tl.int32)) + channels, mask, 0)
        total += values.to(tl.float32) * ((1 - tl.abs(x - tap_x)) * (1 - tl.abs(y - tap_y)))
    targets = squares + 3 * (image * side * side + indices) + channels
    tl.store(targets, (total + 0.5).to(tl.uint8), (indices < side * side) & (channels < 3))
