"""The text that `label` and `score` print."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from tqdm import tqdm

from faceworth.schemas.job import QUALITY_PREFIX, Input
from faceworth.schemas.run import Run

if TYPE_CHECKING:
    from faceworth.schemas.stages import Plan

UNSUBMITTED_JOB_MESSAGE = "Beam's --dry_run built the job and submitted nothing."

# With models of the default size. bfloat16 is from Zen 5, and the others from docs/performance.md.
_CORE_SECONDS_PER_IMAGE = {"bfloat16": 0.096, "float32": 0.23, "int8": 0.187}
_BYTES_PER_LABEL = 220
_BYTES_PER_SCORE = 4.6
_TYPICAL_DIMENSION = 512
_QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
_MAX_SAMPLED_FILES = 64  # Up to a million images, which take a second to read


def format_table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  " + "  ".join([name.ljust(first_width), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def format_summary(run: Run) -> str:
    """Return what `label` prints."""
    counts = run.counts
    output_directory = run.options["out"]
    variant_bands = counts.get("variant_band", {})
    photo_bands = {band: count - variant_bands.get(band, 0) for band, count in counts["band"].items()}
    selected_count = counts["reference_origin"]["selected"]
    reference_title = f"references ({selected_count:,} selected)" if selected_count else "references"
    image_counts = {
        "labelled": run.labelled_count - run.variant_count,
        "labelled variants, besides": run.variant_count,
        reference_title: counts["usable_role"]["reference"],
        "without a value from every comparator": counts["usable_role"]["probe"] - run.labelled_count,
        **{status: count for status, count in counts["status"].items() if status != "ok"},
    }
    precisions = {name: model.get("precision", run.precision) for name, model in run.comparators.items()}
    d_primes = ", ".join(f"{name} {calibration.d_prime:.2f}" for name, calibration in run.calibration.items())
    if run.options["calibration"]:
        d_primes += f" (of the calibration in {run.options['calibration']}, not of these images)"
    flags = ", ".join(f"{count:,} {flag}" for flag, count in counts["flags"].items() if count)
    lines = [
        *_format_layouts(Input(**source) for source in run.inputs),
        *run.notes,
        f"{counts['images']:,} images of {counts['subjects']:,} subjects "
        f"({run.device}, {_format_precisions(precisions)})",
        format_table([[name, f"{count:,}"] for name, count in image_counts.items() if count]),
        *_format_skipped_references(counts["listed_references_of_absent_subjects"]),
        *_format_portrait_misses(run),
        f"d':      {d_primes}",
        f"Bands:   {_format_bands(photo_bands)}",
    ]
    if run.variant_count:
        lines.append(f"         of the variants: {_format_bands(variant_bands)}")
    lines += [f"Flagged: {flags or 'none'}", f"Labels:  {output_directory}/labels"]
    if run.options["report"]:
        lines.append(f"Report:  {output_directory}/report.html")
    return "\n".join(lines)


def format_score_summary(run: Run) -> str:
    """Return what `score` prints. It reads a sample of the qualities."""
    columns = [column for name in run.comparators for column in (f"serfiq_{name}", f"embedding_norm_{name}")]
    columns += [f"{QUALITY_PREFIX}{name}" for name in run.models]
    lines = [
        *_format_layouts(Input(**source) for source in run.inputs),
        *run.notes,
        f"{run.counts['images']:,} images ({run.device})",
        format_table([[status, f"{count:,}"] for status, count in run.counts["status"].items() if count]),
        _format_quantiles(run, columns),
        f"Qualities: {run.options['out']}/qualities, with the portrait measures and {', '.join(columns)}",
    ]
    return "\n".join(lines)


def format_dry_run(plan: "Plan") -> str:
    from faceworth.inference.hardware import get_cpu_count

    job = plan.job
    counts = plan.counts
    names = plan.job.comparator_names
    image_count = counts.image_count
    reference_count = counts.expected_reference_count
    score_count = max(image_count - reference_count, 0) * reference_count
    variant_count = job.label_options.augment * max(image_count - reference_count, 0) if job.has_labels else 0
    byte_counts: dict[str, float] = {
        "rows": (image_count + variant_count) * _BYTES_PER_LABEL,
        f"embeddings, at {_TYPICAL_DIMENSION} dimensions": (image_count + variant_count)
        * len(names)
        * _TYPICAL_DIMENSION
        * 4,
    }
    if job.has_labels and job.label_options.write_scores:
        byte_counts["scores"] = score_count * len(names) * _BYTES_PER_SCORE
    label_lines = [
        f"{image_count:,} images of {counts.subject_count:,} subjects, with {reference_count:,} references",
        *_format_skipped_references(counts.skipped_reference_count),
        f"Comparators: {', '.join(names)}; {score_count:,} scores each",
    ]
    lines = [
        *_format_layouts(job.inputs),
        *counts.notes,
        *(label_lines if job.has_labels else [f"{image_count:,} images; models: {', '.join(names)}"]),
        *(f"Size of {name}: about {tqdm.format_sizeof(size, 'B')}" for name, size in byte_counts.items()),
    ]
    if job.has_images and job.options.runner == "direct":
        pending_count = plan.pending_image_count + variant_count
        device = plan.config.device
        precisions = {name: plan.config.get_precision(name) for name in names}
        lines.append(f"To embed: up to {pending_count:,} images, on {device} in {_format_precisions(precisions)}")
        if pending_count and device == "cpu":
            seconds = sum(_CORE_SECONDS_PER_IMAGE[precision] for precision in precisions.values()) / len(precisions)
            duration = tqdm.format_interval(pending_count * seconds / get_cpu_count())
            lines.append(f"Time: about {duration} on {get_cpu_count()} cores, with models of the default size")
    return "\n".join([*lines, "Dry run: nothing was written."])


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
    sampled_paths = paths[:: math.ceil(len(paths) / _MAX_SAMPLED_FILES)]
    qualities = pa.concat_tables(parquet_files.read_table(path, columns) for path in sampled_paths)
    title = "quantile" if sampled_paths == paths else f"quantile, of {len(qualities):,} images"
    rows = [[title, *(f"{quantile:.0%}" for quantile in _QUANTILES)]]
    for name in columns:
        if qualities[name].null_count < len(qualities):
            rows.append([name, *(f"{value:.4g}" for value in pc.quantile(qualities[name], _QUANTILES).to_pylist())])
    return format_table(rows)


def _format_layouts(inputs: Iterable[Input]) -> list[str]:
    return [f"{item.dataset} has the {item.layout} layout." for item in inputs if item.layout not in ("", "folders")]


def _format_skipped_references(count: int) -> list[str]:
    return [f"Skipped {count:,} listed references whose subjects are not in the input."] if count else []


def _format_precisions(precisions: Mapping[str, str]) -> str:
    distinct = set(precisions.values())
    if len(distinct) == 1:
        return distinct.pop()
    return " and ".join(f"{precision} for {name}" for name, precision in precisions.items())
