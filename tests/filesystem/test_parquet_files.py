import pyarrow as pa
import pyarrow.parquet as pq

from faceworth.filesystem.parquet_files import read_table, write_table
from faceworth.schemas.errors import CorruptFileError


def test_no_flipped_bit_changes_the_table_unnoticed(tmp_path):
    table, path = pa.table({"name": ["a", "b", None], "value": [1.5, 2.5, 3.5]}), tmp_path / "table.parquet"
    write_table(str(path), table)
    assert pq.read_table(path) == read_table(str(path)) == table
    data, detected_count = path.read_bytes(), 0
    for index, byte in enumerate(data):
        path.write_bytes(data[:index] + bytes([byte ^ 1 << index % 8]) + data[index + 1 :])
        try:
            assert read_table(str(path)) == table
        except CorruptFileError:
            detected_count += 1
    assert detected_count > 0.95 * len(data)
