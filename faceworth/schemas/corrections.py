"""The user's decisions about single images, from `--corrections`."""

from enum import StrEnum

import pyarrow as pa


class Action(StrEnum):
    """What a correction does to its image. The values are those of the table's column `action`."""

    MOVE = "move"  # Gives it another subject
    KEEP = "keep"  # Clears its flags
    DROP = "drop"  # Gives it the status `excluded`


# The rows of the user's table. An empty cell is null.
CORRECTION_ROW_SCHEMA = pa.schema(
    {
        "row_label": pa.string(),  # The row number that an editor or a spreadsheet shows
        "dataset": pa.string(),
        "sample_id": pa.string(),
        "action": pa.string(),
        "subject": pa.string(),
        "subject_dataset": pa.string(),
    }
)

# The corrections that a run stores: one row for each image, with every name as the input spells it.
STORED_CORRECTION_SCHEMA = pa.schema(
    {
        "dataset": pa.string(),
        "sample_id": pa.string(),
        "action": pa.string(),
        "subject": pa.string(),  # Null unless the action is `move`
        "subject_dataset": pa.string(),  # Null unless the subject is in another data set
        "labelled_dataset": pa.string(),  # The image's key in the labels, or null if it has left the input
        "labelled_sample_id": pa.string(),
        "is_new_subject": pa.bool_(),  # Whether the input has no image of `subject`
    }
)

# The columns that are added to the samples of a partition with a corrected image
ACTION_COLUMN = "correction_action"
LISTED_DATASET_COLUMN = "listed_dataset"  # A move can change the column `dataset`.
