"""The text that `label` and `score` print."""

import math
import shlex
from collections.abc import Iterable, Mapping

from faceworth.schemas.job import QUALITY_PREFIX, Input
from faceworth.schemas.run import Run

UNSUBMITTED_JOB_MESSAGE = "Beam's --dry_run built the job and submitted nothing."

_QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
_MAX_SAMPLED_FILES = 64  # Up to a million images, which take a second to read


def format_table(rows: list[list[str]]) -> str:
    """Return `rows` as indented text, with the first column aligned to the left and the others to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append("  " + "  ".join(cells))
    return "\n".join(lines)


def format_summary(run: Run) -> str:
    """Return what `label` prints."""
    counts = run.counts
    output_directory = run.options["out"]
    precisions = {name: model.get("precision", run.precision) for name, model in run.comparators.items()}
    lines = [
        *format_layouts(run.sources),
        *run.notes,
        f"{counts['images']:,} images of {counts['subjects']:,} subjects "
        f"({run.device}, {format_precisions(precisions)})",
        _format_image_counts(run),
        *format_skipped_references(counts["listed_references_of_absent_subjects"]),
        *_format_portrait_misses(run),
        _format_d_primes(run),
        *_format_band_lines(run),
        *_format_flags(run),
        f"Labels:  {output_directory}/labels",
    ]
    if run.options["report"]:
        lines.append(f"Report:  {output_directory}/report.html")
    return "\n".join(lines)


def format_score_summary(run: Run) -> str:
    """Return what `score` prints. It reads a sample of the qualities."""
    columns = [column for name in run.comparators for column in (f"serfiq_{name}", f"embedding_norm_{name}")]
    columns += [f"{QUALITY_PREFIX}{name}" for name in run.models]
    lines = [
        *format_layouts(run.sources),
        *run.notes,
        f"{run.counts['images']:,} images ({run.device})",
        format_table([[status, f"{count:,}"] for status, count in run.counts["status"].items() if count]),
        _format_quantiles(run, columns),
        f"Qualities: {run.options['out']}/qualities, with the portrait measures and {', '.join(columns)}",
    ]
    return "\n".join(lines)


def _format_image_counts(run: Run) -> str:
    counts = run.counts
    selected_count = counts["reference_origin"]["selected"]
    reference_title = f"references ({selected_count:,} selected)" if selected_count else "references"
    image_counts = {
        "labelled": run.labelled_count - run.variant_count,
        "labelled variants, besides": run.variant_count,
        reference_title: counts["usable_role"]["reference"],
        "without a value from every comparator": counts["usable_role"]["probe"] - run.labelled_count,
    }
    for status, count in counts["status"].items():
        if status != "ok":
            image_counts[status] = count
    return format_table([[name, f"{count:,}"] for name, count in image_counts.items() if count])


def _format_d_primes(run: Run) -> str:
    d_primes = ", ".join(f"{name} {calibration.d_prime:.2f}" for name, calibration in run.calibration.items())
    if run.options["calibration"]:
        d_primes += f" (of the calibration in {run.options['calibration']}, not of these images)"
    return f"d':      {d_primes}"


def _format_band_lines(run: Run) -> list[str]:
    variant_counts = run.counts.get("variant_band", {})
    photo_counts = {band: count - variant_counts.get(band, 0) for band, count in run.counts["band"].items()}
    lines = [f"Bands:   {_format_bands(photo_counts)}"]
    if run.variant_count:
        lines.append(f"         of the variants: {_format_bands(variant_counts)}")
    return lines


def _format_flags(run: Run) -> list[str]:
    variant_counts = run.counts.get("variant_flags", {})  # A variant only repeats its photo's flags.
    flag_counts = {flag: count - variant_counts.get(flag, 0) for flag, count in run.counts["flags"].items() if count}
    if not flag_counts:
        return ["Flagged: none"]
    lines = ["Flagged: " + ", ".join(f"{count:,} {flag}" for flag, count in flag_counts.items())]
    if run.has_images and flag_counts.keys() != {"duplicate_image"}:
        command = shlex.join(["faceworth", "review", run.options["out"], "--out", "review.html"])
        lines.append(f"         To review them, run: {command}")
    return lines


def _format_bands(band_counts: Mapping[str, int]) -> str:
    total = max(sum(band_counts.values()), 1)
    return ", ".join(f"{band} {count / total:.1%}" for band, count in band_counts.items())


def _format_portrait_misses(run: Run) -> list[str]:
    return [
        f"{count:,} of {run.counts['reference_origin'][origin]:,} {origin} references miss a portrait limit; "
        "see the column portrait_misses."
        for origin, count in run.counts.get("missed_portrait", {}).items()
        if count
    ]


def _format_quantiles(run: Run, columns: list[str]) -> str:
    import pyarrow as pa  # `--help` imports no array library.
    import pyarrow.compute as pc

    from faceworth.filesystem import parquet_files
    from faceworth.storage.labels import list_label_files

    paths = list_label_files(run.options["out"])
    step = math.ceil(len(paths) / _MAX_SAMPLED_FILES)
    sampled_paths = paths[::step]
    qualities = pa.concat_tables(parquet_files.read_table(path, columns) for path in sampled_paths)
    title = "quantile" if sampled_paths == paths else f"quantile, of {len(qualities):,} images"
    rows = [[title, *(f"{quantile:.0%}" for quantile in _QUANTILES)]]
    for name in columns:
        if qualities[name].null_count < len(qualities):
            values = pc.quantile(qualities[name], _QUANTILES).to_pylist()
            rows.append([name, *(f"{value:.4g}" for value in values)])
    return format_table(rows)


def format_layouts(inputs: Iterable[Input]) -> list[str]:
    """Return a line for each input that has a published data set's layout."""
    return [f"{item.dataset} has the {item.layout} layout." for item in inputs if item.layout not in ("", "folders")]


def format_skipped_references(count: int) -> list[str]:
    """Return a line on the skipped entries of the reference list, if there are any."""
    return [f"Skipped {count:,} listed references whose subjects are not in the input."] if count else []


def format_precisions(precisions: Mapping[str, str]) -> str:
    """Return the models' common precision, or each model's if they differ."""
    distinct = set(precisions.values())
    if len(distinct) == 1:
        return distinct.pop()
    return " and ".join(f"{precision} for {name}" for name, precision in precisions.items())
