"""`--format webdataset`: tar files for each split."""

import io
import json
import tarfile
from collections.abc import Iterable

import pyarrow as pa

from faceworth.exporting.exporter import Exporter
from faceworth.exporting.job import Shard
from faceworth.exporting.shard_writer import ShardWriter
from faceworth.exporting.summary import ExportSummary
from faceworth.schemas.options import SPLITS

_JSON_COLUMNS = ["dataset", "sample_id", "subject", "label", "split", "flags"]


class WebDatasetExporter(Exporter):
    """Writes `<split>-<index>.tar`, in which each sample has a .png, a .cls and a .json member."""

    def list_shard_splits(self) -> list[str | None]:
        """Return every split, because no tar file mixes them."""
        return list(SPLITS)

    def write_shard(self, shard: Shard, rows: pa.Table, writer: ShardWriter) -> pa.Table:
        """Write the shard's tar file unless it exists, and return the ids in it."""
        path = f"{shard.name}.tar"
        if writer.find_missing_files([path]):
            with writer.open_file(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
                _add_samples(archive, shard, rows, writer.encode_crops(rows))
        return rows.select(["sample_id"])

    def write_index(self, shard_tables: Iterable[pa.Table]) -> ExportSummary:
        """Count the samples. The tar files need no index."""
        return ExportSummary(sum(len(table) for table in shard_tables))


def _add_samples(archive: tarfile.TarFile, shard: Shard, rows: pa.Table, pngs: Iterable[bytes]) -> None:
    samples = zip(rows.select(_JSON_COLUMNS).to_pylist(), pngs, strict=True)
    for row_index, (metadata, png) in enumerate(samples, start=shard.first_row_index):
        key = f"{shard.split}-{row_index:08d}"
        _add_member(archive, f"{key}.png", png)
        _add_member(archive, f"{key}.cls", str(metadata["label"]).encode())
        _add_member(archive, f"{key}.json", json.dumps(metadata).encode())


def _add_member(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))
