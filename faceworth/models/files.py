"""Identifying a model's file, and converting one that is not a self-contained ONNX file."""

import hashlib
import mmap
import posixpath
from dataclasses import replace

import numpy as np

from faceworth import filesystem
from faceworth.models.cache import Arrays, get_cache_directory, load_cached_arrays
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.options import PathLike

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")


def hash_file(file: PathLike) -> tuple[str, str]:
    """Return the normalised path and the SHA-256 of `file`."""
    path = filesystem.normalize_path(file)
    if not filesystem.is_file(path):
        raise FaceworthError(f"{file}: no such weights file")
    with filesystem.open_file(path) as stream:
        return path, hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def resolve_onnx_file(spec: ModelSpec) -> ModelSpec:
    """Return `spec`, or if its weights are in other files, a copy in the cache that contains them."""
    local_path = fetch_staged_weights(spec).path if filesystem.is_remote(spec.path) else spec.path
    if not filesystem.parse_file_size(filesystem.get_change_token(local_path)):
        raise FaceworthError(f"{spec.path} is empty")
    with open(local_path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"\n\x08location\x12") < 0:  # The key of a tensor's external file
            return spec
    import onnx

    from faceworth.models.onnx_graph import convert_model_errors

    with convert_model_errors(spec.path):
        model = onnx.load(local_path, format="protobuf", load_external_data=False)
        tensors = [*model.graph.initializer, *(field.t for node in model.graph.node for field in node.attribute)]
        for tensor in filter(onnx.external_data_helper.uses_external_data, tensors):
            fields = {entry.key: entry.value for entry in tensor.external_data}
            path = f"{posixpath.dirname(spec.path)}/{fields['location']}"
            if ".." in fields["location"].split("/") or not filesystem.is_file(path):
                raise FaceworthError(f"{spec.path} needs its weights file {fields['location']} in its own directory")
            tensor.raw_data = filesystem.read_bytes(path, int(fields.get("offset", 0)), int(fields.get("length", -1)))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        return _store_converted_model(spec, model.SerializeToString())


def resolve_checkpoint(spec: ModelSpec) -> ModelSpec:
    """Return `spec` as FaceNet, which each worker exports, or as an ONNX export of its IResNet in the cache."""

    def export_network() -> Arrays:
        from faceworth.models.checkpoints import export_checkpoint  # Imports torch

        is_facenet, data = export_checkpoint(fetch_staged_weights(spec).path, spec.path)
        arrays = {"onnx": np.frombuffer(data, np.uint8)}
        if is_facenet:
            load_cached_arrays("facenet-export", [spec.sha256], lambda: arrays)
        return {} if is_facenet else arrays

    arrays = load_cached_arrays("checkpoint", [spec.sha256], export_network)
    return _store_converted_model(spec, arrays["onnx"].tobytes()) if arrays else replace(spec, kind="facenet")


def _store_converted_model(spec: ModelSpec, data: bytes) -> ModelSpec:
    sha256 = hashlib.sha256(data).hexdigest()
    if not (path := get_cache_directory() / sha256).is_file():
        filesystem.write_bytes(str(path), data)
    return replace(spec, path=str(path), sha256=sha256, source_path=spec.path)
