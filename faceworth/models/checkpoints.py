"""Reading a checkpoint without running any code that it contains, and exporting its network to ONNX."""

import io
import pickle
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch

from faceworth.imaging.alignment import ALIGNED_SIDE, FACENET_SIDE
from faceworth.models import iresnet
from faceworth.models.network import summarize_error
from faceworth.schemas.errors import FaceworthError

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch", "FloatStorage"),
    ("torch", "HalfStorage"),
    ("torch", "DoubleStorage"),
    ("torch", "LongStorage"),
}
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_TORCH_SIGNATURES = (b"PK", b"\x80\x02")  # Of a zip file and of a pickle
_FACENET_ANCHOR_KEY = "conv2d_1a.conv.weight"
_MAX_SEARCHED_DICTIONARIES = 100  # A checkpoint's dictionaries may contain each other.
_MAX_CAUSE_LENGTH = 120  # torch lists every missing tensor.
_EXPORT_OPSET = 13


@dataclass(frozen=True)
class CheckpointExport:
    """The ONNX file of a checkpoint, whose network is either FaceNet or an IResNet."""

    data: bytes
    is_facenet: bool


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return one of _ALLOWED_GLOBALS, and raise UnpicklingError for any other name."""
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict")
        return super().find_class(module, name)


def _load_tensors(file: IO[bytes], **kwargs: Any) -> Any:
    return _TensorUnpickler(file, **kwargs).load()


def load_state_dict(path: str) -> dict[str, torch.Tensor]:
    """Return the contents of a safetensors or PyTorch file. Only tensors and plain containers are unpickled."""
    with open(path, "rb") as file:
        header = file.read(len(_LEGACY_MAGIC))
    # A safetensors file starts with an 8-byte length, and then JSON.
    is_safetensors = header[8:9] == b"{" and not header.startswith(_TORCH_SIGNATURES)
    if is_safetensors:
        return safetensors.torch.load_file(path)
    if header != _LEGACY_MAGIC:
        with open(path, "rb") as file:  # Given a path, torch would choose the format by its suffix.
            return torch.load(file, map_location="cpu", weights_only=True)
    # facenet-pytorch's files predate torch's zip format, and torch's own safe reader no longer accepts those.
    restricted_pickle = SimpleNamespace(Unpickler=_TensorUnpickler, load=_load_tensors, __name__=__name__)
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=restricted_pickle)


def export_checkpoint(path: str, file_name: str) -> CheckpointExport:
    """Return the ONNX export of the checkpoint at `path`. Raises FaceworthError, which names it `file_name`."""
    try:
        state = _find_backbone_state(load_state_dict(path))
        if _FACENET_ANCHOR_KEY in state:
            return CheckpointExport(_export_network(_build_facenet(state), FACENET_SIDE), is_facenet=True)
        return CheckpointExport(_export_network(iresnet.build_iresnet(state), ALIGNED_SIDE), is_facenet=False)
    except pickle.UnpicklingError:
        cause = "it contains more than tensors"
    except Exception as error:
        cause = summarize_error(error)[:_MAX_CAUSE_LENGTH]
    raise FaceworthError(
        f"{file_name} is not a state dict of facenet-pytorch's network or an IResNet ({cause}); export it to ONNX"
    )


def _export_network(network: torch.nn.Module, side: int) -> bytes:
    example = torch.zeros(1, 3, side, side)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.eval(), (example,), file, dynamo=False, opset_version=_EXPORT_OPSET)  # type: ignore[arg-type]
    return file.getvalue()


def _find_backbone_state(checkpoint: Any) -> iresnet.State:
    """Remove the dictionaries and prefixes, such as `state_dict` and `module.`, around a known network's tensors."""
    dictionaries = [checkpoint]
    for dictionary in dictionaries:  # Grows during the loop: a breadth-first search
        for key, value in dictionary.items():
            if isinstance(value, dict) and len(dictionaries) < _MAX_SEARCHED_DICTIONARIES:
                dictionaries.append(value)
            for anchor_key in (_FACENET_ANCHOR_KEY, *iresnet.ANCHOR_KEYS):
                if str(key).endswith(anchor_key):
                    return iresnet.select_tensors(dictionary, key.removesuffix(anchor_key))
    raise ValueError("its tensors have other names")


def _build_facenet(state: iresnet.State) -> torch.nn.Module:
    """Return facenet-pytorch's network without its classifier and its final normalisation."""
    from facenet_pytorch import InceptionResnetV1

    network = InceptionResnetV1()
    network.load_state_dict({key: value for key, value in state.items() if not key.startswith("logits.")})
    *feature_layers, _dropout, linear, batch_norm = network.children()  # In the order of its forward pass
    return torch.nn.Sequential(*feature_layers, torch.nn.Flatten(), linear, batch_norm)
