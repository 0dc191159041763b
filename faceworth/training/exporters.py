"""Writing crops and labels in the formats that trainers read."""

import io
import json
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields

import pyarrow as pa
from more_itertools import ichunked
from tqdm.auto import tqdm

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import get_cpu_count
from faceworth.readers.crops import encode_crop, read_crops
from faceworth.schemas.options import SPLITS

_SAMPLES_PER_SHARD = 10_000
_ROWS_PER_TASK = 64


@dataclass(frozen=True)
class SampleMetadata:
    """Columns of the labels, and the contents of a WebDataset sample's .json member."""

    dataset: str
    sample_id: str
    subject: str
    label: int
    split: str
    flags: list[str]


type EncodedSample = tuple[SampleMetadata, bytes]


def encode_samples(tables: Iterable[pa.Table]) -> Iterator[EncodedSample]:
    """Yield each row with its crop as PNG. A lossy format would lower the quality that was labelled."""

    def encode_rows(labels: pa.Table) -> list[EncodedSample]:
        rows = labels.select([field.name for field in fields(SampleMetadata)]).to_pylist()
        crops = read_crops(labels)
        return [(SampleMetadata(**row), encode_crop(crop, "PNG")) for row, crop in zip(rows, crops, strict=True)]

    chunks = (table.slice(start, _ROWS_PER_TASK) for table in tables for start in range(0, len(table), _ROWS_PER_TASK))
    samples = (sample for chunk in prefetch(encode_rows, chunks, get_cpu_count() + 1) for sample in chunk)
    yield from tqdm(samples, "Cropping", unit=" images", leave=False, disable=None)


def write_sdd_fiqa(samples: Iterable[EncodedSample], directory: str) -> int:
    """Write crops and SDD-FIQA's lists of paths and scores. Return the number of samples."""
    # SDD-FIQA splits lines on any white space, so a directory whose path contains some gets relative paths.
    prefix = "" if re.search(r"\s", directory) else f"{directory}/"
    sample_count = 0
    with ExitStack() as stack:
        list_names = ("labels", *SPLITS)
        lists = {name: stack.enter_context(filesystem.open_atomic(f"{directory}/{name}.txt")) for name in list_names}
        for sample_count, (metadata, png) in enumerate(samples, 1):
            sanitized_id = re.sub(r"[^A-Za-z0-9_-]+", "_", metadata.sample_id)[-80:]
            path = f"images/{sample_count // _SAMPLES_PER_SHARD:04d}/{sample_count:08d}_{sanitized_id}.png"
            filesystem.write_bytes(f"{directory}/{path}", png)
            for name in ("labels", metadata.split):
                lists[name].write(f"{prefix}{path}\t{metadata.label}\n".encode())
    return sample_count


def write_webdataset(samples: Iterable[EncodedSample], directory: str, split: str) -> int:
    """Write the shards of one split. Return the number of samples."""
    sample_count = 0
    for shard_index, shard in enumerate(ichunked(samples, _SAMPLES_PER_SHARD)):
        with (
            filesystem.open_atomic(f"{directory}/{split}-{shard_index:05d}.tar") as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            for metadata, png in shard:
                members = {"png": png, "cls": b"%d" % metadata.label, "json": json.dumps(asdict(metadata)).encode()}
                for suffix, data in members.items():
                    member = tarfile.TarInfo(f"{split}-{sample_count:08d}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
                sample_count += 1
    return sample_count
