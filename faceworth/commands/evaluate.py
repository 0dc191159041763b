"""faceworth evaluate"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.external_scores import ExternalScores, read_external_scores
from faceworth.evaluation.protocols import get_input_protocol, read_protocol
from faceworth.evaluation.qualities import Evaluation, Evaluator, QualityFunction, list_quality_columns
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.storage import filesystem
from faceworth.storage.labels import find_variants, validate_split
from faceworth.storage.run_reader import RunReader
from faceworth.storage.write_guard import OutputKind, validate_output_file


def evaluate(
    out: PathLike,
    qualities: Mapping[str, PathLike] | None = None,
    *,
    models: Mapping[str, PathLike] | None = None,
    pairs: PathLike | None = None,
    split: str | None = None,
    seed: int = 0,
) -> Evaluation:
    """Compute the error-versus-discard characteristic (EDC) of a run's utilities, its SER-FIQ and other scores.

    Args:
        out: The output directory of `label` or `score`.
        qualities: Names, and files of ids and quality scores in which higher is better, or outputs of `score`.
        models: Names, and quality models from `train`, which are run on the evaluated images.
        pairs: LFW's pairs.txt or a table of pairs, to evaluate on those instead of on all pairs of the subjects.
        split: `train`, `validation` or `test`, to evaluate only on those subjects.
        seed: The seed of the sample on which a large run is evaluated.

    Returns:
        The partial areas (pAUC) with their intervals, and the curves.

    Raises:
        FaceworthError: If the run or its embeddings are missing, or another file is invalid.
    """
    reader = RunReader.open(out, "evaluate")
    validate_split(split)
    run = reader.run
    if not run.comparators:
        raise FaceworthError(f"{out} has no embeddings to compare; run `faceworth score` with a --comparator")
    if split and not run.has_labels:
        raise FaceworthError(f"--split needs labels, and {out} is the output of `faceworth score`")
    evaluator = Evaluator(
        reader, read_qualities(reader, qualities or {}), _load_models(reader, models or {}), split, seed
    )
    if not pairs and run.has_labels and all(source["kind"] != "pairs" for source in run.inputs):
        return evaluator.evaluate_subjects()
    images = _read_ids(reader, "subject")
    if not (
        protocol := read_protocol(filesystem.normalize_path(pairs), images)
        if pairs
        else get_input_protocol(run, images)
    ):
        raise FaceworthError(f"{out} is the output of `faceworth score`, which knows no mated pairs; pass --pairs")
    evaluation = evaluator.evaluate_protocol(protocol)
    return evaluator.evaluate_subjects(evaluation) if run.has_labels and not pairs else evaluation


def write_evaluation_json(evaluation: Evaluation, path: PathLike) -> None:
    curves = [
        {"quality": quality, "comparator": comparator, "pairs": pair_kind, "metric": metric}
        | {"discard": curve.discard_fractions.tolist(), "values": pa.array(curve.values, from_pandas=True).to_pylist()}
        for (pair_kind, comparator, metric), curves in evaluation.curves.items()
        for quality, curve in curves.items()
    ]
    document = {"edc": [asdict(entry) for entry in evaluation.edc], "notes": evaluation.notes, "curves": curves}
    validate_output_file(target := filesystem.normalize_path(path), "--json", OutputKind.EVALUATION)
    filesystem.write_bytes(target, json.dumps(document, indent=1).encode())


def read_qualities(reader: RunReader, paths: Mapping[str, PathLike]) -> dict[str, ExternalScores]:
    """Read each `--quality`. Raises FaceworthError."""
    _validate_names(reader, "--quality", paths)
    ids = _read_ids(reader) if paths else None
    return {name: read_external_scores(filesystem.normalize_path(path), ids, name) for name, path in paths.items()}


def _read_ids(reader: RunReader, *other_columns: str) -> pa.Table:
    """A variant's `uri` is null here, because it names the source photo."""
    columns = ["uri", "dataset", "sample_id", *other_columns, *reader.run.variant_columns]
    ids = pa.concat_tables(reader.iter_tables(columns))
    uris = pc.if_else(find_variants(ids), None, ids["uri"])
    return ids.set_column(ids.column_names.index("uri"), "uri", uris)


def _load_models(reader: RunReader, paths: Mapping[str, PathLike]) -> dict[str, QualityFunction]:
    if not paths:
        return {}
    from faceworth.inference.model_specs import resolve_quality_models
    from faceworth.training.prediction import predict_qualities

    _validate_names(reader, "--model", paths)
    if not reader.run.has_images:
        raise FaceworthError("--model needs images, and this run has only embeddings")
    return {
        name: partial(predict_qualities, spec) for name, spec in zip(paths, resolve_quality_models(paths), strict=True)
    }


def _validate_names(reader: RunReader, option: str, paths: Mapping[str, PathLike]) -> None:
    for name, path in paths.items():
        if not (name and path) or name in list_quality_columns(reader.run):
            raise FaceworthError(f"{option} {name}: write NAME=FILE, with a name that is not one of the run's columns")
