"""InsightFace's verification sets (.bin): a pickle of encoded crops, and of whether each pair of them is mated.

Nothing is unpickled. The opcodes are only parsed, and a call becomes a list of its function's name and arguments.
"""

import io
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from faceworth import filesystem
from faceworth.schemas.columns import EXTRA_PREFIX
from faceworth.schemas.errors import CorruptRecordError, FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.scoring.groups import find_first_members

MATED_COLUMN = "pair_is_mated"  # Passes through to the labels, so that an evaluation needs only the run

_MAX_FILE_BYTES = 2 << 30  # The file is read whole. The published ones have under 100 MB.
_MAX_OPCODES = 10_000_000  # Bounds the time and memory of parsing
_MAX_VALUES_PER_IMAGE = 200  # An array has about 30.
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "NONE": None}
_OPERAND_COUNTS = {
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_TUPLE"), 0),
    **dict.fromkeys(("TUPLE2", "REDUCE", "STACK_GLOBAL"), 2),
    "TUPLE1": 1,
    "TUPLE3": 3,
}


@dataclass(frozen=True)
class _String:
    """Bytes or text, and the span of its opcode."""

    offset: int
    length: int


class _Call(list):
    """A function and its arguments, followed by the state of its result."""


def read_pair_set(path: str) -> tuple[pa.Table, list[bool]]:
    """Return a row for each image, and whether each pair is mated. Raises FaceworthError.

    The file names no subjects. Images that mated pairs connect, directly or through equal bytes, are one subject.
    """
    change_token = filesystem.get_change_token(path)
    if filesystem.parse_file_size(change_token) > _MAX_FILE_BYTES:
        raise FaceworthError(f"{path} is larger than the limit of {_MAX_FILE_BYTES >> 30} GiB for a .bin file")
    data = filesystem.read_bytes(path)
    try:
        image_values, flags = _parse_pickle(data)
        spans = list(map(_find_payload, image_values))
        is_mated = _parse_flags(flags, data)
        if len(spans) != 2 * len(is_mated) or not spans:
            raise ValueError(f"it has {len(spans):,} images for {len(is_mated):,} pairs")
    except (ValueError, TypeError, LookupError, AttributeError, CorruptRecordError) as error:
        raise FaceworthError(f"{path} is not an InsightFace .bin file of images and pairs: {error}") from None
    digests = {span: compute_digest(data[span.offset : span.offset + span.length]) for span in set(spans)}
    first_indices: dict[int, int] = {}
    links = [(index, first_indices.setdefault(digests[span], index)) for index, span in enumerate(spans)]
    links += [(2 * index, 2 * index + 1) for index, mated in enumerate(is_mated) if mated]
    rows = {
        "sample_id": list(map(str, range(len(spans)))),
        "uri": [f"{path}#{span.offset}:{span.length}" for span in spans],
        "subject": find_first_members(len(spans), links).astype(str).tolist(),
        "change_token": [change_token] * len(spans),
        EXTRA_PREFIX + MATED_COLUMN: [is_mated[index // 2] for index in range(len(spans))],
    }
    return pa.table(rows), is_mated


def parse_pickled_string(data: bytes) -> bytes:
    """Return the bytes of the string opcode in `data`. Protocol 2 writes bytes as Latin-1 text."""
    try:
        value: Any = next(pickletools.genops(data))[1]
        return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))
    except (ValueError, TypeError):
        raise CorruptRecordError("corrupt record: not a pickled string") from None


def _parse_pickle(data: bytes) -> Any:
    """Return nested lists of integers, None and _String."""
    file = io.BytesIO(data)
    memo: dict[int, Any] = {}
    stacks: list[list[Any]] = [[]]  # Each MARK starts another.
    for index, (opcode, argument, offset) in enumerate(pickletools.genops(file)):
        name = opcode.name
        stack = stacks[-1]
        if index > _MAX_OPCODES:
            raise ValueError(f"it has more than {_MAX_OPCODES:,} opcodes")
        if name == "MARK":
            stacks.append([])
        elif name in ("LIST", "TUPLE"):
            stacks[-2].append(stacks.pop())
        elif name == "APPENDS":
            stacks[-2][-1].extend(stacks.pop())
        elif name in ("APPEND", "BUILD"):
            stack[-2].append(stack.pop())
        elif name in _OPERAND_COUNTS:
            operands = [stack.pop() for _ in range(_OPERAND_COUNTS[name])][::-1]
            stack.append(_Call(operands) if name == "REDUCE" else operands)
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument or 0])
        elif name == "GLOBAL" or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name))
        elif isinstance(argument, str | bytes | bytearray):
            stack.append(_String(offset or 0, file.tell() - (offset or 0)))
        elif "INT" in name or "LONG" in name:
            stack.append(argument)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the opcode {name}")
    return stacks[0][-1]


def _find_strings(value: Any) -> Iterator[_String]:
    """Yield the strings in `value`, in order, visiting a bounded number of values even if they form a cycle."""
    pending = [value]
    for _ in range(_MAX_VALUES_PER_IMAGE):
        if not pending:
            return
        item = pending.pop()
        if isinstance(item, _String):
            yield item
        elif isinstance(item, list):
            pending += reversed(item[:_MAX_VALUES_PER_IMAGE])


def _find_payload(value: Any) -> _String:
    """Return the bytes of a string or of a NumPy array, which are its longest string."""
    return max(_find_strings(value), key=lambda string: string.length)


def _parse_flags(flags: Any, data: bytes) -> list[bool]:
    def parse_numpy_flags(value: _Call) -> list[bool]:
        strings = (parse_pickled_string(data[s.offset : s.offset + s.length]) for s in _find_strings(value))
        payload = max((string for string in strings if not string.strip(b"\0\1")), key=len)
        return list(map(bool, payload))

    if isinstance(flags, _Call):
        return parse_numpy_flags(flags)
    return [any(parse_numpy_flags(flag)) if isinstance(flag, _Call) else bool(int(flag)) for flag in flags]
