"""Running each model file once, before a job starts, and reading its graph. The results are cached."""

from dataclasses import replace

import numpy as np

from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.quality_models import describe_quality_input, get_quality_conventions
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSpec
from faceworth.schemas.limits import MAX_EMBEDDING_DIMENSION
from faceworth.schemas.preprocessing import Preprocessing

_MAX_LAYER_ERROR = 0.05  # Relative. Quantised outputs differ by about a hundredth.


def check_detector(spec: ModelSpec) -> ModelSpec:
    """Return `spec`. Raises FaceworthError if it cannot run."""

    def run_detector() -> Arrays:
        from faceworth.models.onnx_graph import load_graph, run_on_noise

        sizes = [output.shape[1] for output in run_on_noise(load_graph(fetch_staged_weights(spec)))]
        if sizes != [anchors * width for width in (1, 4, 10) for anchors in (2048, 512, 128)]:
            raise FaceworthError(f"{spec.file_name} is not an SCRFD detector with landmarks, such as det_10g.onnx")
        return {}

    load_cached_arrays("detector-check", [spec.sha256], run_detector)
    return spec


def check_comparator(spec: ModelSpec, stated_convention: str | None) -> ModelSpec:
    """Return `spec` with its convention and whether it has a last layer. Raises FaceworthError if it cannot run."""
    default = inferred = Preprocessing(std=(128,)) if spec.kind == "facenet" else Preprocessing()
    if spec.kind == "onnx":
        analysis = load_cached_arrays("comparator-check", [spec.sha256], lambda: _analyze_comparator(spec))
        inferred = default.update(str(analysis["convention"]))
        spec = replace(spec, has_last_layer=bool(analysis["has_last_layer"]))
    preprocessing = inferred if stated_convention is None else inferred.update(stated_convention)
    return replace(spec, preprocessing=None if preprocessing == default else preprocessing)


def describe_comparators(job: Job) -> list[str]:
    """Return a note on each model with another or an assumed input convention, and on each without SER-FIQ."""
    specs = [spec for spec in job.comparators if spec.kind != "quality"]
    notes = [f"{spec.name}: its input is {spec.preprocessing}" for spec in specs if spec.preprocessing]
    conventions = get_quality_conventions(job.options)
    for spec in job.comparators:
        if spec.kind == "quality":
            notes += [f"{spec.name}: {note}" for note in describe_quality_input(spec, conventions)]
    return notes + [
        f"serfiq_{spec.name} is null, because {spec.file_name} does not end in a linear layer; "
        "`faceworth train-on-top` gives SER-FIQ for any comparator"
        for spec in specs
        if not spec.has_last_layer
    ]


def _analyze_comparator(spec: ModelSpec) -> Arrays:
    from faceworth.models import onnx_graph

    with onnx_graph.convert_model_errors(spec.file_name):
        graph, convention = onnx_graph.load_complete_comparator(fetch_staged_weights(spec))
        graph = onnx_graph.apply_preprocessing(graph, convention)
        (expected,) = onnx_graph.run_on_noise(graph, 2)
        if not 1 < expected.shape[1] <= MAX_EMBEDDING_DIMENSION:
            raise FaceworthError(f"{spec.file_name} returns {expected.shape[1]:,} numbers, which is not an embedding")
        has_last_layer = False
        backbone = onnx_graph.remove_last_layer(graph)
        layer = backbone.last_layer
        if layer and layer.weight.shape[1] == expected.shape[1]:
            (hidden,) = onnx_graph.run_on_noise(backbone, 2)
            error = (
                np.linalg.norm(hidden @ layer.weight + layer.bias - expected)
                if hidden.shape[1] == len(layer.weight)
                else np.inf
            )
            has_last_layer = not error > _MAX_LAYER_ERROR * np.linalg.norm(expected)
    return {"convention": np.array(str(convention)), "has_last_layer": np.array(has_last_layer)}
