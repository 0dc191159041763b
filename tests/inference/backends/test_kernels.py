import os
import subprocess
import sys

import pytest

from faceworth.inference.backends.torch_resampling import resample_with_torch
from tests.helpers import ROOT
from tests.inference.backends import kernel_checks
from tests.inference.helpers import TORCH_DEVICES


def test_kernels_in_the_interpreter_equal_torch_and_opencv():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", kernel_checks.__name__]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=True)


@pytest.mark.cuda
def test_kernels_on_a_gpu_equal_torch_and_opencv():
    kernel_checks.check_kernels("cuda")


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_resampler_equals_opencv(device):
    kernel_checks.check_resampler(resample_with_torch, device)
