"""Telling the user what `--corrections` does in a run."""

import pyarrow as pa

from faceworth.schemas.corrections import Action
from faceworth.schemas.job import Job
from faceworth.storage.corrections import count_corrections, read_earlier_corrections
from faceworth.storage.work_directory import WorkFile, open_work_directory

_KEY_COLUMNS = ["dataset", "sample_id"]


def describe_corrections(job: Job) -> list[str]:
    """Return the notes on the job's resolved corrections, or none if it has no table."""
    if job.corrections_path is None:
        return []
    corrections = open_work_directory(job).read_table(WorkFile.CORRECTIONS)
    counts = count_corrections(corrections)
    notes = [f"{counts[Action.MOVE]:,} moved, {counts[Action.KEEP]:,} kept, {counts[Action.DROP]:,} dropped"]
    if job.label_options.corrections is None:
        notes[0] += ", as in the previous run. To remove them, pass --corrections with a table that has only a header"

    is_present = corrections["labelled_sample_id"].is_valid()
    present = corrections.filter(is_present)
    new_subjects = present["subject"].filter(present["is_new_subject"]).unique()
    if len(new_subjects) > 0:
        notes.append(f"{len(new_subjects):,} subjects are new, such as {new_subjects[0].as_py()!r}")
    absent = corrections.filter(corrections["labelled_sample_id"].is_null())
    if len(absent) > 0:
        notes.append(f"{len(absent):,} corrected images have left the input, such as {absent['sample_id'][0]}")
    removed = _find_removed_corrections(read_earlier_corrections(job), corrections)
    if len(removed) > 0:
        notes.append(
            f"{len(removed):,} corrections of the previous run are not in {job.label_options.corrections} and no "
            f"longer apply, such as that of {removed['sample_id'][0]}"
        )
    return [f"corrections: {note}" for note in notes]


def _find_removed_corrections(earlier: pa.Table, current: pa.Table) -> pa.Table:
    earlier_keys = earlier.select(_KEY_COLUMNS)
    return earlier_keys.join(current.select(_KEY_COLUMNS), _KEY_COLUMNS, join_type="left anti", use_threads=False)
