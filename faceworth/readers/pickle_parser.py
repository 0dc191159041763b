"""Parsing the structure of a pickle without unpickling it, so that none of its code runs.

Lists and tuples become lists. A string becomes its location in the file, and a call a list of its function and its
arguments.
"""

import io
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from faceworth.schemas.errors import CorruptRecordError

_MAX_OPCODE_COUNT = 10_000_000  # Bounds the time and the memory of parsing
_MAX_VISITED_VALUES = 200  # Ends a search through a cyclic structure. A NumPy array has about 30 values.
_CONSTANT_OPCODES = {"NEWTRUE": True, "NEWFALSE": False, "NONE": None, "GLOBAL": None}
# The opcodes that replace a fixed number of operands with one value
_OPERAND_COUNTS = {
    "EMPTY_LIST": 0,
    "EMPTY_TUPLE": 0,
    "TUPLE1": 1,
    "TUPLE2": 2,
    "TUPLE3": 3,
    "REDUCE": 2,
    "STACK_GLOBAL": 2,
}
_IGNORED_OPCODES = ("PROTO", "FRAME", "STOP")


@dataclass(frozen=True)
class PickledString:
    """The location of an opcode with bytes or text."""

    offset: int
    length: int

    def get_opcode(self, data: bytes) -> bytes:
        """Return the opcode and its argument from the pickle `data`."""
        return data[self.offset : self.offset + self.length]


class PickledCall(list):
    """A function and its arguments, followed by the state of its result."""


def parse_pickle(data: bytes) -> Any:
    """Return the pickled value as nested lists of integers, booleans, None, PickledString and PickledCall.

    Invalid `data` raises ValueError, TypeError, LookupError or AttributeError.
    """
    file = io.BytesIO(data)
    memo: dict[int, Any] = {}
    stacks: list[list[Any]] = [[]]  # Each MARK starts another.
    for index, (opcode, argument, offset) in enumerate(pickletools.genops(file)):
        if index > _MAX_OPCODE_COUNT:
            raise ValueError(f"it has more than {_MAX_OPCODE_COUNT:,} opcodes")
        name = opcode.name
        stack = stacks[-1]
        if name == "MARK":
            stacks.append([])
        elif name in ("LIST", "TUPLE"):
            items = stacks.pop()
            stacks[-1].append(items)
        elif name == "APPENDS":
            items = stacks.pop()
            target = stacks[-1][-1]
            target.extend(items)
        elif name in ("APPEND", "BUILD"):
            item = stack.pop()
            stack[-1].append(item)
        elif name == "REDUCE":
            stack.append(PickledCall(_pop_operands(stack, name)))
        elif name in _OPERAND_COUNTS:
            stack.append(_pop_operands(stack, name))
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name.endswith("PUT"):
            memo[argument or 0] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument or 0])
        elif name in _CONSTANT_OPCODES:
            stack.append(_CONSTANT_OPCODES[name])
        elif isinstance(argument, str | bytes | bytearray):
            start = offset or 0
            stack.append(PickledString(start, file.tell() - start))
        elif "INT" in name or "LONG" in name:
            stack.append(argument)
        elif name not in _IGNORED_OPCODES:
            raise ValueError(f"it has the opcode {name}")
    return stacks[0][-1]


def parse_pickled_string(data: bytes) -> bytes:
    """Return the bytes of the string opcode at the start of `data`. Raises CorruptRecordError."""
    try:
        value: Any
        _, value, _ = next(pickletools.genops(data))
        if isinstance(value, str):  # Protocol 2 writes bytes as Latin-1 text.
            return value.encode("latin-1")
        return bytes(memoryview(value))  # `bytes` alone would accept an integer.
    except (ValueError, TypeError):
        raise CorruptRecordError("corrupt record: not a pickled string") from None


def find_strings(value: Any) -> Iterator[PickledString]:
    """Yield the strings in a parsed `value`, in order. At most _MAX_VISITED_VALUES values are visited."""
    pending_values = [value]
    for _ in range(_MAX_VISITED_VALUES):
        if not pending_values:
            return
        item = pending_values.pop()
        if isinstance(item, PickledString):
            yield item
        elif isinstance(item, list):
            pending_values.extend(reversed(item[:_MAX_VISITED_VALUES]))


def _pop_operands(stack: list[Any], opcode_name: str) -> list[Any]:
    """Remove an opcode's operands from `stack`, and return them in the order in which they were pushed."""
    operands = [stack.pop() for _ in range(_OPERAND_COUNTS[opcode_name])]
    operands.reverse()
    return operands
