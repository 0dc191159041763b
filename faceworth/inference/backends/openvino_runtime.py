"""OpenVINO, imported without its telemetry."""

import sys
from typing import Any

import numpy as np

# Its model converter, which is not used, reports every import to its vendor.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402
import openvino.passes  # noqa: E402

__all__ = ["core", "has_bfloat16", "openvino", "ops", "read_static_model"]

# The binding can deadlock when two threads pass it their first array at the same time.
_ = openvino.Tensor(np.zeros(1)).data

# One for the life of the process. A Core installs a signal stack on a thread, and leaves it dangling when another
# thread destroys the Core, so that the next signal crashes the process.
core = openvino.Core()


def has_bfloat16() -> bool:
    """Return whether the processor has bfloat16 instructions."""
    return core.get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.bf16


def read_static_model(onnx_file: str | bytes, batch_size: int, side: int) -> Any:
    """Return an ONNX file, given by its path or its contents, for one input shape and with its constants folded."""
    model = core.read_model(onnx_file)
    model.reshape([batch_size, 3, side, side])
    openvino.passes.ConstantFolding().run_on_model(model)
    return model
