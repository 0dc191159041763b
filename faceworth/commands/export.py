"""faceworth export"""

from typing import get_args

from faceworth import filesystem
from faceworth.filesystem.csv_files import write_csv
from faceworth.schemas.options import SPLITS, ExportFormat, PathLike, validate_choice
from faceworth.storage.labels import iter_labels, read_run
from faceworth.storage.write_guard import OutputKind, validate_new_directory, validate_output_file


def export(
    out: PathLike,
    format: ExportFormat,
    path: PathLike,
    *,
    split: str | None = None,
    keep_wrong_subject: bool = False,
    no_face_as_zero: bool = False,
) -> int:
    """Export a run's labels as a CSV file, or with the crops of `FaceDataset` for a trainer.

    Args:
        out: The run's output directory.
        format: `csv`, `sdd-fiqa` or `webdataset`.
        path: The CSV file, or a new or empty directory.
        split: `train`, `validation` or `test`, to export only that split.
        keep_wrong_subject: Whether to include the crops that are flagged `wrong_subject` or `wrong_reference`.
        no_face_as_zero: Whether to include the probes without a detected face, with the label 0.

    Returns:
        The number of exported rows.

    Raises:
        FaceworthError: If the run is incomplete or has no images to crop, or `path` is a file that it did not export.
    """
    run = read_run(out)
    target = filesystem.normalize_path(path)
    validate_choice("--format", format, get_args(ExportFormat))
    if format == "csv":
        validate_output_file(target, "--out", OutputKind.LABELS_CSV, run)
        return write_csv(iter_labels(out, split), target)
    validate_new_directory(target, "--out", run)
    from faceworth.readers import crops  # A CSV export needs no image library.
    from faceworth.training import exporters

    row_count = 0
    for name in SPLITS if format == "webdataset" and not split else [split]:
        samples = exporters.encode_samples(crops.iter_training_rows(out, name, keep_wrong_subject, no_face_as_zero))
        if format == "sdd-fiqa":
            row_count += exporters.write_sdd_fiqa(samples, target)
        else:
            row_count += exporters.write_webdataset(samples, target, str(name))
    return row_count
