"""The alternative names of columns, for every table that a user supplies.

All names are normalised (`normalize_column_name`). A reader appends the names that only its own kind of table uses.
"""

PATH_ALIASES = ("path", "filepath", "file_path", "image_path", "img_path")
FILE_NAME_ALIASES = ("filename", "file_name", "file", "image", "img", "image_name")
PERSON_ALIASES = ("subject_id", "identity", "identity_id", "person", "person_id")
CLASS_ALIASES = ("label", "class", "class_id", "cls")  # Such a column may hold the subject, or any other class.

# The columns that identify an image of a run, in order of preference
IMAGE_ID_COLUMNS = ("sample_id", "uri", *PATH_ALIASES, *FILE_NAME_ALIASES)
# The columns that can only hold the subject, in order of preference
SUBJECT_COLUMNS = ("subject", *PERSON_ALIASES)

# One column for each coordinate, in place of the list columns `box` and `landmarks`
BOX_COLUMNS = ("x1", "y1", "x2", "y2")
LANDMARK_COLUMNS = ("p1x", "p1y", "p2x", "p2y", "p3x", "p3y", "p4x", "p4y", "p5x", "p5y")
