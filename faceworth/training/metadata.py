"""The metadata in a trained model's file. It contains no path and no name of a subject or a data set."""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx

from faceworth.evaluation.results import Evaluation
from faceworth.evaluation.threshold_table import describe_thresholds
from faceworth.evaluation.training_digest import METADATA_KEY, TrainingDigest
from faceworth.imaging.alignment import ALIGNED_SIDE, TEMPLATE
from faceworth.models.files import hash_file
from faceworth.models.weights import DEFAULTS
from faceworth.schemas.job import ModelSpec
from faceworth.schemas.run import Run
from faceworth.training.quality_graph import INPUT_NAME

QUALITY_NAME = "model"  # The trained model's name in its evaluations and thresholds

_DESCRIPTION = "Face image quality in [0, 100] of ArcFace-aligned RGB crops in [0, 1], N x 3 x 112 x 112"
_MIN_RELIABLE_PAIRS = 2000  # 100 false non-matches at an FNMR of 5%, whose count has a standard error of 10%
_LANDMARK_DECIMALS = 4  # As InsightFace publishes its template
_INSIGHTFACE_TERMS = "non-commercial research only"
_DEFAULT_WEIGHTS_TERMS = {  # As in docs/models.md
    "detector": _INSIGHTFACE_TERMS,
    "arcface": _INSIGHTFACE_TERMS,
    "facenet": "trained on VGGFace2, so check that data set's terms",
}


def list_thresholds(evaluations: Mapping[int, Evaluation]) -> list[dict[str, Any]]:
    """Return the trained model's thresholds in each evaluation, with that run's index as `run`.

    The runs are not pooled, because the same `min_quality` discards very different fractions of two populations.
    """
    thresholds = []
    for run_index, evaluation in evaluations.items():
        for threshold in evaluation.thresholds:
            if threshold.quality == QUALITY_NAME:
                thresholds.append({**asdict(threshold), "run": run_index})
    return thresholds


def describe_threshold_sample(evaluation: Evaluation) -> str:
    """Return on how much data the thresholds of `evaluation` were measured, with a warning if that is little."""
    pair_count = max(threshold.mated_count for threshold in evaluation.thresholds)
    description = f"Measured on {len(evaluation.images):,} images of test subjects, with {pair_count:,} mated pairs."
    if pair_count < _MIN_RELIABLE_PAIRS:
        description += " With so few pairs, the FNMRs are only rough."
    return description


def set_metadata(
    model: onnx.ModelProto,
    *,
    backbone: ModelSpec,
    runs: Sequence[Run],
    digest: TrainingDigest,
    evaluations: Mapping[int, Evaluation],
) -> None:
    """Replace all metadata of `model` with the entries that docs/gate.md describes.

    Args:
        model: The trained model.
        backbone: The network that it contains.
        runs: The runs that it was trained on.
        digest: Recognises the training subjects.
        evaluations: For the index of each run that has test rows, the model's evaluation on them.
    """
    backbone_name = posixpath.basename(backbone.file_name)
    _, backbone_sha256 = hash_file(backbone.file_name)  # That of the user's file, also if `backbone` is a conversion
    _delete_exporter_metadata(model)
    model.doc_string = _DESCRIPTION
    properties = {
        "thresholds": json.dumps(list_thresholds(evaluations)),
        "thresholds_note": _describe_thresholds(evaluations),
        "input": json.dumps(_describe_input()),
        "backbone": json.dumps({"name": backbone_name, "sha256": backbone_sha256}),
        "terms": _describe_terms(backbone_name, backbone_sha256, runs),
        METADATA_KEY: digest.encode(),
    }
    onnx.helper.set_model_props(model, properties)


def _describe_thresholds(evaluations: Mapping[int, Evaluation]) -> str:
    measured = {run_index: evaluation for run_index, evaluation in evaluations.items() if evaluation.thresholds}
    if not measured:
        return "No thresholds: the test split has too few mated pairs. Measure them with `faceworth evaluate --model`."
    captions = dict.fromkeys(describe_thresholds(evaluation) for evaluation in measured.values())
    sentences = list(captions)
    for run_index, evaluation in measured.items():
        sentences.append(f"Run {run_index}: {describe_threshold_sample(evaluation)}")
    sentences.append("They apply only to similar photos. For others, use `faceworth evaluate --model`.")
    return " ".join(sentences)


def _describe_input() -> dict[str, Any]:
    return {
        "name": INPUT_NAME,
        "shape": [None, 3, ALIGNED_SIDE, ALIGNED_SIDE],
        "layout": "NCHW",
        "dtype": "float32",
        "channels": "RGB",
        "range": [0, 1],
        "alignment": "arcface",
        "landmarks": TEMPLATE.astype(float).round(_LANDMARK_DECIMALS).tolist(),
        "out_of_range": "nan",
    }


def _describe_terms(backbone_name: str, backbone_sha256: str, runs: Sequence[Run]) -> str:
    """Return the terms of the backbone and of the models behind the labels. Only the default weights' are known."""
    backbone_terms = "faceworth does not know them, so check with their publisher"
    labelling_hashes = set(_iter_model_hashes(runs))
    labelling_sentences = []
    for role, terms in _DEFAULT_WEIGHTS_TERMS.items():
        weights = DEFAULTS[role]
        if weights.sha256 == backbone_sha256:
            backbone_terms = terms
        if weights.sha256 in labelling_hashes:
            labelling_sentences.append(f"Its labels were computed with {weights.file}: {terms}.")
    sentences = [
        f"This file contains the weights of {backbone_name}, whose terms apply to it: {backbone_terms}.",
        *labelling_sentences,
        "The terms of the training images, and of every model that labelled them, may apply too.",
    ]
    return " ".join(sentences)


def _iter_model_hashes(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        yield run.detector["sha256"]
        for comparator in run.comparators.values():
            yield comparator["sha256"]


def _delete_exporter_metadata(message: Any) -> None:
    """Clear the descriptions in a protobuf `message` and below it. Exporters store stack traces with paths in them."""
    for descriptor, value in message.ListFields():
        if descriptor.name in ("doc_string", "metadata_props"):
            message.ClearField(descriptor.name)
        elif descriptor.message_type is not None:
            children = value if descriptor.is_repeated else [value]
            for child in children:
                _delete_exporter_metadata(child)
