"""The cells and the caption of the table of an evaluation's thresholds."""

from collections.abc import Sequence

from faceworth.evaluation.quality_columns import UTILITY_PREFIX
from faceworth.evaluation.results import PROTOCOL, Evaluation, QualityThreshold

_MAX_SHOWN_QUALITIES = 3  # Each takes up to eight rows, so that the table fits on one screen.


def select_gate_qualities(evaluation: Evaluation) -> list[str]:
    """Return the few qualities whose thresholds a summary shows, with the lowest pAUC first.

    They are those of `--quality` and `--model`, or else the run's best column that needs no reference.
    """
    if not evaluation.thresholds:
        return []
    available_names = {entry.quality for entry in evaluation.thresholds}
    pauc_table = evaluation.get_pauc_table(evaluation.thresholds[0].pairs)
    ranked_names = [name for name in pauc_table if name in available_names]
    source_names = [name for name in ranked_names if name in evaluation.source_names]
    if source_names:
        return source_names[:_MAX_SHOWN_QUALITIES]
    reference_free_names = [name for name in ranked_names if not name.startswith(UTILITY_PREFIX)]
    return reference_free_names[:1] or ranked_names[:1]


def describe_thresholds(evaluation: Evaluation) -> str:
    """Return the caption, which says what the columns count, or why there is no table."""
    if not evaluation.thresholds:
        return "No thresholds: there are too few mated pairs to measure an FNMR."
    pair_kind = evaluation.thresholds[0].pairs
    images = "the protocol's images" if pair_kind == PROTOCOL else "the probes"
    return (
        f"Thresholds: a gate that accepts quality >= min_quality discards this fraction of {images}. The FNMR is that "
        f"of the remaining mated {pair_kind} pairs, at the comparator threshold that gives 5% without a gate."
    )


def format_threshold_rows(evaluation: Evaluation, qualities: Sequence[str]) -> list[list[str]]:
    """Return the header, and a row for each threshold of `qualities` with each comparator's FNMR."""
    fnmr_titles = [f"FNMR of {comparator}" for comparator in evaluation.comparators]
    rows = [["quality", "min_quality", "discard", *fnmr_titles]]
    for quality in qualities:
        entries_by_min_quality: dict[float, list[QualityThreshold]] = {}
        for entry in evaluation.thresholds:
            if entry.quality == quality:
                entries_by_min_quality.setdefault(entry.min_quality, []).append(entry)
        for entries in entries_by_min_quality.values():
            rows.append(_format_row(entries, evaluation.comparators))
    return rows


def _format_row(entries: Sequence[QualityThreshold], comparators: Sequence[str]) -> list[str]:
    """Return the cells of one gate. A comparator without an entry has too few remaining pairs, and gets a dash."""
    gate = entries[0]
    fnmr_cells = dict.fromkeys(comparators, "-")
    for entry in entries:
        fnmr_cells[entry.comparator] = f"{entry.fnmr:.2%}"
    return [gate.quality, gate.format_min_quality(), f"{gate.discard:.1%}", *fnmr_cells.values()]
