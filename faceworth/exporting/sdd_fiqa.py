"""`--format sdd-fiqa`: PNG files, and lists of their paths and labels."""

import re
from collections.abc import Iterable
from contextlib import ExitStack

import pyarrow as pa

from faceworth import filesystem
from faceworth.exporting.exporter import Exporter
from faceworth.exporting.job import Shard
from faceworth.exporting.shard_writer import ShardWriter
from faceworth.exporting.summary import ExportSummary
from faceworth.schemas.options import SPLITS

_FILES_PER_DIRECTORY = 10_000  # Larger directories are slow to list.
_MAX_ID_LENGTH = 80  # In a file's name, well below the limit of 255 bytes


class SddFiqaExporter(Exporter):
    """Writes `images/<directory>/<number>_<id>.png`, `labels.txt` and a list for each split."""

    def write_shard(self, shard: Shard, rows: pa.Table, writer: ShardWriter) -> pa.Table:
        """Write one file for each row, and return their paths, labels and splits."""
        numbered_ids = enumerate(rows["sample_id"].to_pylist(), start=shard.first_row_index + 1)
        paths = [_format_path(number, sample_id) for number, sample_id in numbered_ids]
        writer.write_crop_files(rows, paths)
        return pa.table({"path": paths, "label": rows["label"], "split": rows["split"]})

    def write_index(self, shard_tables: Iterable[pa.Table]) -> ExportSummary:
        """Write the lists of `path<TAB>label`."""
        directory = self.job.directory
        # SDD-FIQA splits lines on any white space, so a directory whose path contains some gets relative paths.
        prefix = "" if re.search(r"\s", directory) else f"{directory}/"
        row_count = 0
        with ExitStack() as stack:
            list_files = {}
            for name in ("labels", *SPLITS):
                list_files[name] = stack.enter_context(filesystem.open_atomic(f"{directory}/{name}.txt"))
            for table in shard_tables:
                for row in table.to_pylist():
                    line = f"{prefix}{row['path']}\t{row['label']}\n".encode()
                    list_files["labels"].write(line)
                    list_files[row["split"]].write(line)
                row_count += len(table)
        return ExportSummary(row_count)


def _format_path(number: int, sample_id: str) -> str:
    safe_id = re.sub(r"[^A-Za-z0-9_-]+", "_", sample_id)[-_MAX_ID_LENGTH:]
    return f"images/{number // _FILES_PER_DIRECTORY:04d}/{number:08d}_{safe_id}.png"
