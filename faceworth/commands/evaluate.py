"""faceworth evaluate"""

import json
from collections.abc import Mapping
from dataclasses import asdict

import pyarrow as pa

from faceworth import filesystem
from faceworth.evaluation.edc import Curve
from faceworth.evaluation.external_scores import read_external_scores
from faceworth.evaluation.image_ids import read_image_ids
from faceworth.evaluation.pauc_table import validate_table_path, write_pauc_table
from faceworth.evaluation.qualities import Evaluator
from faceworth.evaluation.quality_columns import list_quality_columns
from faceworth.evaluation.results import CurveKey, Evaluation
from faceworth.evaluation.sources import ExternalScores, ModelScores
from faceworth.inference.hardware import require_gpus
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.schemas.options import Device, PathLike, validate_device, validate_seed
from faceworth.storage.labels import validate_split
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file


def evaluate(
    out: PathLike,
    qualities: Mapping[str, PathLike] | None = None,
    *,
    models: Mapping[str, PathLike] | None = None,
    preprocess: Mapping[str, str] | None = None,
    device: Device = "auto",
    pairs: PathLike | None = None,
    split: str | None = None,
    keep_flagged: bool = False,
    keep_trained: bool = False,
    seed: int = 0,
    table: PathLike | None = None,
    json_path: PathLike | None = None,
) -> Evaluation:
    """Compute the error-versus-discard characteristic (EDC) of a run's utilities, its SER-FIQ and other scores.

    Args:
        out: The output directory of `label` or `score`.
        qualities: Names, and files of ids and quality scores in which higher is better, or outputs of `score`.
        models: Names, and ONNX quality models, which are run on the evaluated images.
        preprocess: Names of `models`, and their input conventions, such as `mean=127.5,std=127.5`.
        device: `auto`, `cpu` or `cuda`, to run `models` on.
        pairs: A list of pairs, to evaluate on those instead of on all pairs of the subjects.
        split: `train`, `validation` or `test`, to evaluate only on those subjects.
        keep_flagged: Whether to include the images that the run has flagged.
        keep_trained: Whether to include the subjects that a model was trained on.
        seed: The seed of the sample on which a large run is evaluated.
        table: A .csv or .tex file, to write every pAUC to.
        json_path: A file, to write every pAUC and curve to.

    Returns:
        The partial areas (pAUC) with their intervals, the curves, and notes on what was left out.

    Raises:
        FaceworthError: If the run or its embeddings are missing, or an argument or another file is invalid.
    """
    validate_split(split)
    validate_seed(seed)
    validate_device(device)
    if device == "cuda":
        require_gpus()  # Fails before anything is read.
    reader = RunReader.open(out, "evaluate")
    if not reader.run.comparators:
        raise FaceworthError(f"{out} has no embeddings to compare; run `faceworth score` with a --comparator")
    if split and not reader.run.has_labels:
        raise FaceworthError(f"--split needs labels, and {out} is the output of `faceworth score`")
    qualities = qualities or {}
    models = models or {}
    shared_names = qualities.keys() & models.keys()
    if shared_names:
        raise FaceworthError(f"{min(shared_names)} names both a --quality and a --model")
    if table:
        validate_table_path(filesystem.normalize_path(table))
    if json_path:
        validate_output_file(filesystem.normalize_path(json_path), "--json", OutputKind.EVALUATION)

    evaluator = Evaluator(
        reader,
        _read_qualities(reader, qualities),
        _load_models(reader, models, preprocess or {}, device),
        split=split,
        seed=int(seed),
        keep_flagged=keep_flagged,
        keep_trained=keep_trained,
    )
    evaluation = evaluator.evaluate(pairs)
    if table:
        write_pauc_table(evaluation, filesystem.normalize_path(table))
    if json_path:
        write_evaluation_json(evaluation, json_path)
    return evaluation


def write_evaluation_json(evaluation: Evaluation, path: PathLike) -> None:
    """Write every area and curve, and what was left out. Raises FaceworthError if `path` is another file."""
    document = {
        "edc": [asdict(entry) for entry in evaluation.edc],
        "notes": evaluation.notes,
        "exclusions": [
            {"unit": unit, "reason": reason, "count": count}
            for (unit, reason), count in sorted(evaluation.exclusions.items())
        ],
        "curves": _list_curves(evaluation.curves),
        "image_curves": _list_curves(evaluation.image_curves),
    }
    path = filesystem.normalize_path(path)
    validate_output_file(path, "--json", OutputKind.EVALUATION)
    filesystem.write_bytes(path, json.dumps(document, indent=1).encode())


def _read_qualities(reader: RunReader, paths: Mapping[str, PathLike]) -> dict[str, ExternalScores]:
    """Read each `--quality`. Raises FaceworthError."""
    if not paths:
        return {}
    _validate_names(reader, "--quality", paths)
    images = read_image_ids(reader, "image_digest") if reader.run.format_version > 1 else read_image_ids(reader)
    return {name: read_external_scores(filesystem.normalize_path(path), images, name) for name, path in paths.items()}


def _list_curves(curves: Mapping[CurveKey, Mapping[str, Curve]]) -> list[dict[str, object]]:
    return [
        {
            "quality": quality,
            "comparator": comparator,
            "pairs": pair_kind,
            "metric": metric,
            "discard": curve.discard_fractions.tolist(),
            "values": pa.array(curve.values, from_pandas=True).to_pylist(),  # JSON has null, but no NaN.
        }
        for (pair_kind, comparator, metric), curves_by_quality in curves.items()
        for quality, curve in curves_by_quality.items()
    ]


def _load_models(
    reader: RunReader, paths: Mapping[str, PathLike], conventions: Mapping[str, str], device: Device
) -> dict[str, ModelScores]:
    unknown_names = conventions.keys() - paths.keys() - {QUALITY_PREFIX + name for name in paths}
    if unknown_names:
        raise FaceworthError(f"--preprocess names {min(unknown_names)}, which is not a --model")
    if not paths:
        return {}
    from faceworth.training.prediction import load_quality_models  # Imports the image libraries

    _validate_names(reader, "--model", paths)
    if not reader.run.has_images:
        raise FaceworthError("--model needs images, and this run has only embeddings")
    return load_quality_models(paths, conventions, device)


def _validate_names(reader: RunReader, option: str, paths: Mapping[str, PathLike]) -> None:
    for name, path in paths.items():
        if not (name and path) or name in list_quality_columns(reader.run):
            raise FaceworthError(f"{option} {name}: write NAME=FILE, with a name that is not one of the run's columns")
        if name in ("_random", "_best"):
            raise FaceworthError(f"{option} {name}: that name is reserved for a baseline curve")
