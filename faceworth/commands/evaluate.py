"""The function behind `faceworth evaluate`."""

from collections.abc import Mapping

from faceworth import filesystem
from faceworth.evaluation.external_scores import read_external_scores
from faceworth.evaluation.image_ids import read_image_ids
from faceworth.evaluation.json_file import validate_json_path, write_evaluation_json
from faceworth.evaluation.pauc_table import validate_table_path, write_pauc_table
from faceworth.evaluation.qualities import Evaluator
from faceworth.evaluation.quality_columns import list_quality_columns
from faceworth.evaluation.results import ORACLE_CURVE, RANDOM_CURVE, Evaluation
from faceworth.evaluation.sources import ExternalScores, ModelScores
from faceworth.inference.hardware import require_gpus
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import QUALITY_PREFIX
from faceworth.schemas.options import Device, PathLike, validate_device, validate_seed
from faceworth.storage.labels import validate_split
from faceworth.storage.run_reader import RunReader, list_digest_columns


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
        keep_flagged: Whether to include the images that the run has flagged. Those that are `excluded` never are.
        keep_trained: Whether to include the subjects that a model was trained on.
        seed: The seed of the sample on which a large run is evaluated.
        table: A .csv or .tex file, to write every pAUC to.
        json_path: A file, to write every pAUC, threshold and curve to.

    Returns:
        The partial areas (pAUC) with their intervals, the curves, the effect of each of several quality thresholds,
        and notes on what was left out.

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
        validate_json_path(filesystem.normalize_path(json_path))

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
        write_evaluation_json(evaluation, filesystem.normalize_path(json_path))
    return evaluation


def _read_qualities(reader: RunReader, paths: Mapping[str, PathLike]) -> dict[str, ExternalScores]:
    """Read each `--quality`. Raises FaceworthError."""
    if not paths:
        return {}
    _validate_names(reader, "--quality", paths)
    images = read_image_ids(reader, *list_digest_columns(reader.run))
    scores = {}
    for name, path in paths.items():
        scores[name] = read_external_scores(filesystem.normalize_path(path), images, name)
    return scores


def _load_models(
    reader: RunReader, paths: Mapping[str, PathLike], conventions: Mapping[str, str], device: Device
) -> dict[str, ModelScores]:
    """Load each `--model` with its `--preprocess`. Raises FaceworthError."""
    column_names = {QUALITY_PREFIX + name for name in paths}
    unknown_names = conventions.keys() - paths.keys() - column_names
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
    """Raise FaceworthError, naming `option`, unless each of `paths` has a file and an unused name."""
    for name, path in paths.items():
        if not name or not path or name in list_quality_columns(reader.run):
            raise FaceworthError(f"{option} {name}: write NAME=FILE, with a name that is not one of the run's columns")
        if name in (RANDOM_CURVE, ORACLE_CURVE):
            raise FaceworthError(f"{option} {name}: that name is reserved for a baseline curve")
