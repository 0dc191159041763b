"""Deriving file names from users' text that are valid and distinct on Linux, macOS and Windows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from faceworth.filesystem.directories import is_hidden
from faceworth.schemas.fingerprints import compute_digest

_MAX_NAME_BYTES = 100  # With a hash and the affixes of a temporary file, a name stays below the limit of 255.
_match_windows_device = re.compile(r"(?i)(?:con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³])(?:\.|$)").match
_search_hash_suffix = re.compile(r"-[0-9a-f]{16}$").search


def sanitize_name(text: str) -> str:
    """Return `text` as one path component of letters, digits, `_`, `-` and `.`. Different texts may share a result."""
    name = re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", text))
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = name.strip(".-")  # A leading dot hides a file, a hyphen reads as an option, and Windows drops a final dot.
    if not name or is_hidden(name) or _match_windows_device(name):
        return f"_{name}"
    return name


def append_hash(name: str, unique_id: str) -> str:
    """Return `name` with 16 hexadecimal digits that depend only on `unique_id`."""
    return f"{name}-{compute_digest(unique_id.encode()):016x}"


def create_distinct_names(texts: Sequence[str], unique_ids: Sequence[str], reserved: Collection[str]) -> list[str]:
    """Return a name for each of `texts`. It ends in the hash of its id only where it would be ambiguous otherwise.

    Args:
        texts: Any text, not necessarily distinct.
        unique_ids: A distinct id for each of `texts`.
        reserved: Names, in lower case, that no result may have.
    """
    names = [sanitize_name(text) for text in texts]
    name_counts = Counter(_fold_name(name) for name in names)
    for index, unique_id in enumerate(unique_ids):
        folded_name = _fold_name(names[index])
        is_shared = name_counts[folded_name] > 1 or folded_name in reserved
        if is_shared or _search_hash_suffix(folded_name):  # The latter could equal another name with its hash.
            names[index] = append_hash(names[index], unique_id)
    return names


def _fold_name(name: str) -> str:
    """Return a form in which names are equal if any file system treats them so. NTFS compares them in upper case."""
    return unicodedata.normalize("NFKC", name.upper().casefold())
