"""Identifying a model's file, and converting one that is not a self-contained ONNX file."""

import hashlib
import mmap
import posixpath
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from faceworth import filesystem
from faceworth.models.cache import Arrays, get_cache_directory, load_cached_arrays
from faceworth.models.file_hash import compute_sha256
from faceworth.models.network import convert_model_errors
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import PathLike

if TYPE_CHECKING:
    import onnx

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_EXTERNAL_DATA_MARKER = b"\n\x08location\x12"  # The serialised key of a tensor's external file


def hash_file(file: PathLike) -> tuple[str, str]:
    """Return the normalised path and the SHA-256 of `file`. Raises FaceworthError if it does not exist."""
    path = filesystem.normalize_path(file)
    if not filesystem.is_file(path):
        raise FaceworthError(f"{file}: no such weights file")
    return path, compute_sha256(path)


def resolve_onnx_file(spec: ModelSpec) -> ModelSpec:
    """Return `spec`, or if its weights are in other files, a copy in the cache that contains them."""
    local_path = fetch_staged_weights(spec).path if filesystem.is_remote(spec.path) else spec.path
    if not filesystem.parse_file_size(filesystem.get_change_token(local_path)):
        raise FaceworthError(f"{spec.path} is empty")
    if not _has_external_data(local_path):
        return spec
    import onnx

    with convert_model_errors(spec.path):
        model = onnx.load(local_path, format="protobuf", load_external_data=False)
        tensors = list(model.graph.initializer)
        for node in model.graph.node:
            tensors.extend(attribute.t for attribute in node.attribute)
        for tensor in tensors:
            if onnx.external_data_helper.uses_external_data(tensor):
                _embed_external_data(tensor, spec.path)
        return _store_converted_model(spec, model.SerializeToString())


def is_checkpoint(path: str) -> bool:
    """Return whether `path` has the suffix of a PyTorch or safetensors file."""
    return path.lower().endswith(_CHECKPOINT_SUFFIXES)


def is_facenet_checkpoint(spec: ModelSpec) -> bool:
    """Return whether a checkpoint is FaceNet's and not an IResNet's. Raises FaceworthError if it is neither."""
    return _load_iresnet_export(spec) is None


def convert_iresnet_checkpoint(spec: ModelSpec) -> ModelSpec | None:
    """Return `spec` as an ONNX file in the cache, or None if it is FaceNet's. Raises FaceworthError."""
    export = _load_iresnet_export(spec)
    if export is None:
        return None
    return _store_converted_model(spec, export.tobytes())


def load_facenet_export(spec: ModelSpec) -> np.ndarray:
    """Return the bytes of the ONNX export of a local FaceNet checkpoint. They are cached."""

    def export_network() -> Arrays:
        from faceworth.models.checkpoints import export_checkpoint  # Imports torch

        return {"onnx": np.frombuffer(export_checkpoint(spec.path, spec.file_name).data, np.uint8)}

    return load_cached_arrays("facenet-export", [spec.sha256], export_network)["onnx"]


def _load_iresnet_export(spec: ModelSpec) -> np.ndarray | None:
    """Return the bytes of a checkpoint's ONNX export, or None if it is FaceNet's. The result is cached."""

    def export_network() -> Arrays:
        from faceworth.models.checkpoints import export_checkpoint  # Imports torch

        export = export_checkpoint(fetch_staged_weights(spec).path, spec.path)
        arrays = {"onnx": np.frombuffer(export.data, np.uint8)}
        if export.is_facenet:
            load_cached_arrays("facenet-export", [spec.sha256], lambda: arrays)  # For `load_facenet_export`
            return {}
        return arrays

    return load_cached_arrays("checkpoint", [spec.sha256], export_network).get("onnx")


def _has_external_data(local_path: str) -> bool:
    """Search the file's bytes, which is much faster than importing onnx and parsing them."""
    with open(local_path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(_EXTERNAL_DATA_MARKER) >= 0


def _embed_external_data(tensor: "onnx.TensorProto", model_path: str) -> None:
    """Read the values of `tensor` from their file beside `model_path`, which may be in an object store."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields["location"]
    path = f"{posixpath.dirname(model_path)}/{location}"
    if ".." in location.split("/") or not filesystem.is_file(path):
        raise FaceworthError(f"{model_path} needs its weights file {location} in its own directory")
    offset = int(fields.get("offset", 0))
    length = int(fields.get("length", -1))
    tensor.raw_data = filesystem.read_bytes(path, offset, length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _store_converted_model(spec: ModelSpec, data: bytes) -> ModelSpec:
    sha256 = hashlib.sha256(data).hexdigest()
    path = get_cache_directory() / sha256
    if not path.is_file():
        filesystem.write_bytes(str(path), data)
    return replace(spec, path=str(path), sha256=sha256, source_path=spec.path)
