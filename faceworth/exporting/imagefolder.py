"""`--format imagefolder`: a cleaned recognition set, with one directory for each person."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.exporting import subjects
from faceworth.exporting.exporter import Exporter
from faceworth.exporting.file_names import append_hash, create_distinct_names, sanitize_name
from faceworth.exporting.job import Shard
from faceworth.exporting.shard_writer import ShardWriter
from faceworth.exporting.summary import ExportSummary
from faceworth.exporting.work_directory import WORK_DIRECTORY_NAME
from faceworth.filesystem.csv_files import write_csv
from faceworth.storage.label_parts import LabelPart

_INDEX_FILE = "index.csv"
_INDEX_COLUMNS = ["path", "class", "dataset", "sample_id", "subject", "role", "label", "pooled_label", "split"]
# InsightFace's trainer reads a directory with the last two as RecordIO.
_RESERVED_NAMES = (WORK_DIRECTORY_NAME, _INDEX_FILE, "train.rec", "train.idx")
# Tables in the work directory
_CLASSES_TABLE = "classes"
_REPEATS_TABLE = "repeats"


class ImageFolderExporter(Exporter):
    """Writes `<class>/<name>.png`, and `index.csv`, which maps each file to its row. A class is one person."""

    def select_rows(self, labels: pa.Table) -> pa.Table:
        """Return the unflagged photos, with the references."""
        return self.job.selection.select_recognition_rows(labels)

    def scan_subjects(self, part: LabelPart, rows: pa.Table) -> subjects.SubjectScan:
        """Return the subjects of `rows`, and the duplicate subjects in `part`."""
        return subjects.scan_subjects(part, rows)

    def prepare_shards(self, scan: subjects.SubjectScan) -> None:
        """Write each subject's class, and the rows that merging turns into repeats."""
        person_ids = subjects.find_persons(scan)
        class_names = _create_class_names(set(person_ids.values()))
        classes = {
            "subject_id": pa.array(list(person_ids), pa.string()),
            "class": pa.array([class_names[person_id] for person_id in person_ids.values()], pa.string()),
        }
        self.job.work_directory.write_table(_CLASSES_TABLE, pa.table(classes))
        repeated_row_ids = pa.array(subjects.find_repeated_rows(scan.alias_photos, person_ids), pa.string())
        self.job.work_directory.write_table(_REPEATS_TABLE, pa.table({"row_id": repeated_row_ids}))

    def write_shard(self, shard: Shard, rows: pa.Table, writer: ShardWriter) -> pa.Table:
        """Write one file for each row that is no repeat, and return their rows of the index."""
        rows = rows.append_column("row_id", subjects.create_ids(rows["dataset"], rows["sample_id"]))
        repeats = self.job.work_directory.read_table(_REPEATS_TABLE)
        rows = rows.filter(pc.invert(pc.is_in(rows["row_id"], repeats["row_id"])))

        classes = self.job.work_directory.read_table(_CLASSES_TABLE)
        subject_ids = subjects.create_ids(rows["dataset"], rows["subject"])
        rows = rows.append_column("class", classes["class"].take(pc.index_in(subject_ids, classes["subject_id"])))

        paths = []
        for row in rows.select(["class", "sample_id", "row_id"]).to_pylist():
            paths.append(f"{row['class']}/{_format_file_name(row['sample_id'], row['row_id'])}")
        writer.write_crop_files(rows, paths)
        return rows.append_column("path", pa.array(paths, pa.string())).select(_INDEX_COLUMNS)

    def write_index(self, shard_tables: Iterable[pa.Table]) -> ExportSummary:
        """Write `index.csv`, and count the classes."""
        class_sizes: Counter[str] = Counter()

        def iter_index_tables() -> Iterator[pa.Table]:
            yield pa.table(dict.fromkeys(_INDEX_COLUMNS, pa.nulls(0)))  # An export without rows has a header too.
            for table in shard_tables:
                class_sizes.update(table["class"].to_pylist())
                yield table

        row_count = write_csv(iter_index_tables(), f"{self.job.directory}/{_INDEX_FILE}")
        single_image_class_count = list(class_sizes.values()).count(1)
        return ExportSummary(row_count, len(class_sizes), single_image_class_count)


def _create_class_names(person_ids: set[str]) -> dict[str, str]:
    """Return the name of each person's directory."""
    unique_ids = list(person_ids)
    texts = [subjects.get_subject(person_id) for person_id in unique_ids]
    names = create_distinct_names(texts, unique_ids, _RESERVED_NAMES)
    return dict(zip(unique_ids, names, strict=True))


def _format_file_name(sample_id: str, row_id: str) -> str:
    """Return the image's own name with a hash, because several directories and aliases may share one class."""
    stem, _ = posixpath.splitext(posixpath.basename(sample_id))
    return f"{append_hash(sanitize_name(stem), row_id)}.png"
