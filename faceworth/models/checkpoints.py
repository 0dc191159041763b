"""Reading a checkpoint without running any code that it contains, and exporting its network to ONNX."""

import io
import pickle
import warnings
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch

from faceworth.imaging.alignment import ALIGNED_SIDE, FACENET_SIDE
from faceworth.models import iresnet
from faceworth.schemas.errors import FaceworthError

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
    *(("torch", f"{kind}Storage") for kind in ("Float", "Half", "Double", "Long")),
}
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_FACENET_ANCHOR_KEY = "conv2d_1a.conv.weight"


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict")
        return super().find_class(module, name)


def _load_tensors(file: IO[bytes], **kwargs: Any) -> Any:
    return _TensorUnpickler(file, **kwargs).load()


def load_state_dict(path: str) -> dict[str, torch.Tensor]:
    with open(path, "rb") as file:
        head = file.read(len(_LEGACY_MAGIC))
    if head[8:9] == b"{" and not head.startswith((b"PK", b"\x80\x02")):
        return safetensors.torch.load_file(path)
    if head != _LEGACY_MAGIC:
        with open(path, "rb") as file:  # Given a path, torch would choose the format by its suffix.
            return torch.load(file, map_location="cpu", weights_only=True)
    # facenet-pytorch's files predate torch's zip format, and torch's own safe reader no longer accepts those.
    restricted = SimpleNamespace(Unpickler=_TensorUnpickler, load=_load_tensors, __name__=__name__)
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=restricted)


def export_checkpoint(path: str, file_name: str) -> tuple[bool, bytes]:
    """Return whether the checkpoint is FaceNet's and not an IResNet's, and its ONNX export. Raises FaceworthError."""
    try:
        state = _find_backbone_state(load_state_dict(path))
        is_facenet = _FACENET_ANCHOR_KEY in state
        network, side = (
            (_build_facenet(state), FACENET_SIDE) if is_facenet else (iresnet.build_iresnet(state), ALIGNED_SIDE)
        )
        example, exported = torch.zeros(1, 3, side, side), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network.eval(), (example,), exported, dynamo=False, opset_version=13)  # type: ignore[arg-type]
    except Exception as error:
        cause = (
            "it contains more than tensors"
            if isinstance(error, pickle.UnpicklingError)
            else " ".join(str(error).split())[:120]
        )
        raise FaceworthError(
            f"{file_name} is not a state dict of facenet-pytorch's network or an IResNet ({cause}); export it to ONNX"
        ) from None
    return is_facenet, exported.getvalue()


def _find_backbone_state(checkpoint: Any) -> iresnet.State:
    """Remove the dictionaries and prefixes, such as `state_dict` and `module.`, around a known network's tensors."""
    pending = [checkpoint]
    for state in pending:
        for key, value in state.items():
            pending += [value] if isinstance(value, dict) and len(pending) < 100 else []
            for anchor in filter(str(key).endswith, (_FACENET_ANCHOR_KEY, *iresnet.ANCHOR_KEYS)):
                prefix = key.removesuffix(anchor)
                return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    raise ValueError("its tensors have other names")


def _build_facenet(state: iresnet.State) -> torch.nn.Module:
    from facenet_pytorch import InceptionResnetV1

    network = InceptionResnetV1()
    network.load_state_dict({key: value for key, value in state.items() if not key.startswith("logits.")})
    layers = list(network.children())  # In the order of its forward pass, without the final normalisation
    return torch.nn.Sequential(*layers[:-3], torch.nn.Flatten(), *layers[-2:])
