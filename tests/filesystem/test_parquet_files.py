import pyarrow as pa
import pyarrow.parquet as pq

from faceworth.filesystem.parquet_files import read_table, write_table
from faceworth.schemas.errors import CorruptFileError


def test_no_flipped_bit_changes_the_table_unnoticed(tmp_path):
    table = pa.table({"name": ["a", "b", None], "value": [1.5, 2.5, 3.5]})
    path = tmp_path / "table.parquet"
    write_table(str(path), table)
    assert pq.read_table(path) == read_table(str(path)) == table
    data = path.read_bytes()
    detected_count = 0
    for index in range(len(data)):
        corrupt_data = bytearray(data)
        corrupt_data[index] ^= 1 << (index % 8)
        path.write_bytes(corrupt_data)
        try:
            assert read_table(str(path)) == table
        except CorruptFileError:
            detected_count += 1
    # Only a flip that hides the checksum goes undetected: one in its marker.
    assert detected_count >= len(data) - len(b"faceworth-xxh3:")
