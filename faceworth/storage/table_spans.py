"""Several tables in one temporary file, of which each can be read alone: a shuffle that needs no memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from faceworth.storage import filesystem


@dataclass(frozen=True)
class TableSpan:
    """The location of a table in Arrow's stream format."""

    path: str
    start: int
    length: int

    def read_table(self) -> pa.Table:
        """Read only this table's bytes."""
        return pa.ipc.open_stream(filesystem.read_bytes(self.path, self.start, self.length)).read_all()


def write_table_spans(path: str, tables: Iterable[pa.Table]) -> list[TableSpan]:
    """Write `tables` to one file that only its owner can read, and return the location of each."""
    spans = []
    sink = pa.BufferOutputStream()
    for table in tables:
        start = sink.tell()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        spans.append(TableSpan(path, start, sink.tell() - start))
    filesystem.write_bytes(path, sink.getvalue(), private=True)
    return spans
