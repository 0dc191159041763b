"""Checks of the Triton kernels. Without a GPU they run in Triton's interpreter, which needs a process of its own."""

import numpy as np
import torch

from faceworth.imaging.pyramid import Pyramids, compute_pyramid_bytes, write_pyramid


def apply_plain_epilogue(values, factors, residual=None):
    scale, shift, slope = factors
    total = values.float() * scale[:, None, None] + shift[:, None, None]
    if residual is not None:
        total = total + residual
    return torch.nn.functional.prelu(total, slope).to(values.dtype)


def check_epilogue(device):
    from faceworth.inference.backends.kernels import apply_epilogue

    torch.manual_seed(0)
    for shape in [(1, 1, 1, 1), (3, 40, 7, 5), (2, 28, 8, 8), (5, 2, 30, 9)]:
        for dtype in (torch.float16, torch.float32):
            values, residual = torch.randn(2, *shape).to(device, dtype)
            factors = torch.randn(3, shape[1]).to(device)
            for operands in ((values, factors), (values, factors, residual)):
                torch.testing.assert_close(apply_epilogue(*operands), apply_plain_epilogue(*operands))
    overflowed = torch.tensor([torch.inf, -torch.inf, torch.nan], device=device).view(1, 1, 1, 3)
    assert not apply_epilogue(overflowed, torch.tensor([[1.0], [0], [0]], device=device)).isfinite().any()


def check_resampler(resampler, device):
    """Compare with OpenCV on noise, at every pyramid level and across the images' edges."""
    random = np.random.default_rng(0)
    pixels = np.zeros(4 << 20, np.uint8)
    levels = []
    offset = 0
    for width, height in [(250, 250), (1, 1), (801, 333), (7, 400), (512, 512), (250, 250)]:
        image = random.integers(0, 256, (height, width, 3), np.uint8)
        levels.append(write_pyramid(image, pixels, offset, 1, (0, 0)))
        offset += compute_pyramid_bytes(width, height)
    levels = np.array(levels, np.int32)
    angles = random.uniform(-0.3, 0.3, len(levels))
    steps = np.array([1, 0.1, 9, 2, 4, 0.7])
    cosines = np.cos(angles) * steps
    sines = np.sin(angles) * steps
    transforms = np.stack([cosines, -sines, -3 * steps, sines, cosines, -2 * steps], axis=1).reshape(-1, 2, 3)
    expected = Pyramids(pixels, levels).resample(transforms, 37)
    transforms[-1] = np.nan  # A row without a face must not read out of bounds.
    pixels, levels, transforms = (torch.from_numpy(array).to(device) for array in (pixels, levels, transforms))
    actual = Pyramids(pixels, levels, resampler).resample(transforms, 37).cpu().numpy()
    assert expected[:-1].any(axis=(1, 2, 3)).all()
    errors = np.abs(actual[:-1].astype(int) - expected[:-1])
    assert errors.mean() < 1
    assert errors.max() <= 8  # OpenCV 4 rounds coordinates to 1/32 of a pixel.


def check_kernels(device):
    from faceworth.inference.backends.kernels import resample_with_triton

    check_epilogue(device)
    check_resampler(resample_with_triton, device)


if __name__ == "__main__":
    check_kernels("cpu")
