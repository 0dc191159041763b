"""The text that `--dry-run` prints."""

from statistics import fmean

from tqdm import tqdm

from faceworth.cli.formatting import format_layouts, format_precisions, format_skipped_references
from faceworth.inference.config import get_model_precision
from faceworth.inference.hardware import get_cpu_count
from faceworth.schemas.stages import Plan

# With models of the default size. bfloat16 is from Zen 5, and the others from docs/performance.md.
_CORE_SECONDS_PER_IMAGE = {"bfloat16": 0.096, "float32": 0.23, "int8": 0.187}
# Measured in compressed Parquet files
_BYTES_PER_LABEL = 220
_BYTES_PER_SCORE = 4.6
_TYPICAL_DIMENSION = 512  # Of both default comparators
_BYTES_PER_EMBEDDING = 4 * _TYPICAL_DIMENSION


def format_dry_run(plan: Plan) -> str:
    """Return the counts of `plan`, and estimates of its output's size and of its duration."""
    job = plan.job
    lines = [*format_layouts(job.inputs), *plan.counts.notes, *_format_counts(plan)]
    for name, byte_count in _estimate_sizes(plan).items():
        lines.append(f"Size of {name}: about {tqdm.format_sizeof(byte_count, 'B')}")
    if job.has_images and job.options.runner == "direct":
        lines += _format_pending_work(plan)
    lines.append("Dry run: nothing was written.")
    return "\n".join(lines)


def _format_counts(plan: Plan) -> list[str]:
    counts = plan.counts
    names = ", ".join(spec.name for spec in plan.job.models.crop_models)
    if not plan.job.has_labels:
        return [f"{counts.image_count:,} images; models: {names}"]
    return [
        f"{counts.image_count:,} images of {counts.subject_count:,} subjects, "
        f"with {counts.expected_reference_count:,} references",
        *format_skipped_references(counts.skipped_reference_count),
        f"Comparators: {names}; {_count_scores(plan):,} scores each",
    ]


def _estimate_sizes(plan: Plan) -> dict[str, float]:
    """Return the bytes of each part of the output."""
    job = plan.job
    row_count = plan.counts.image_count + _count_variants(plan)
    comparator_count = len(job.comparators)
    byte_counts: dict[str, float] = {"rows": row_count * _BYTES_PER_LABEL}
    byte_counts[f"embeddings, at {_TYPICAL_DIMENSION} dimensions"] = row_count * comparator_count * _BYTES_PER_EMBEDDING
    if job.has_labels and job.label_options.write_scores:
        byte_counts["scores"] = _count_scores(plan) * comparator_count * _BYTES_PER_SCORE
    return byte_counts


def _format_pending_work(plan: Plan) -> list[str]:
    image_count = plan.pending_image_count + _count_variants(plan)
    device = plan.config.device
    precisions = {spec.name: get_model_precision(plan.config, spec) for spec in plan.job.models.crop_models}
    lines = [f"To embed: up to {image_count:,} images, on {device} in {format_precisions(precisions)}"]
    if image_count > 0 and device == "cpu":
        core_seconds = image_count * fmean(_CORE_SECONDS_PER_IMAGE[precision] for precision in precisions.values())
        duration = tqdm.format_interval(core_seconds / get_cpu_count())
        lines.append(f"Time: about {duration} on {get_cpu_count()} cores, with models of the default size")
    return lines


def _count_probes(plan: Plan) -> int:
    return max(plan.counts.image_count - plan.counts.expected_reference_count, 0)


def _count_scores(plan: Plan) -> int:
    return _count_probes(plan) * plan.counts.expected_reference_count


def _count_variants(plan: Plan) -> int:
    return plan.job.label_options.augment * _count_probes(plan) if plan.job.has_labels else 0
