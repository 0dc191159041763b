"""The former location of `formats.pair_set`."""

from faceworth.readers.formats.pair_set import MATED_COLUMN, read_pair_set

__all__ = ["MATED_COLUMN", "read_pair_set"]
