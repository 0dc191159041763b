"""The file formats that are recognised only to say how to convert them."""

import re

from faceworth.schemas.errors import FaceworthError

_EXTRACT = "extract it, and pass the directory"
_WRITE_EMBEDDINGS = "write the vectors to Parquet, with the columns subject, role and embedding_<name>"
# A pattern of the first bytes, a description of the format, and how to convert it
_SIGNATURES = (
    (rb"\xfd7zXZ", "an xz archive", "decompress it with `xz -d`"),
    (rb"BZh\d1AY", "a bzip2 archive", "decompress it with `bzip2 -d`"),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", "decompress it with `zstd -d`"),
    (rb"\x1f\x8b", "a gzip file", "decompress it with `gzip -d`, or name it .tar.gz if it is a tar file"),
    (rb"7z\xbc\xaf", "a 7z archive", _EXTRACT),
    (rb"Rar!", "a RAR archive", _EXTRACT),
    (rb"\x93NUMPY|PK\x03\x04.{26}[^/]*\.npy", "a NumPy array (.npy or .npz)", _WRITE_EMBEDDINGS),
    (rb"\x89HDF", "an HDF5 file", _WRITE_EMBEDDINGS),
    (rb"MATLAB \d", "a MATLAB file", "export its table as CSV"),
    (rb"ARROW1|\xff{4}", "an Arrow file", "convert it with pyarrow.parquet.write_table or Dataset.to_parquet"),
    (rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^/]*/data\.pkl", "a pickle, which is never loaded", _WRITE_EMBEDDINGS),
    (
        rb"PK\x03\x04|\xd0\xcf\x11\xe0",
        "a spreadsheet (xlsx, xls or ods) or another zip file",
        "export the sheet as CSV",
    ),
    (rb"\x0a\x23\xd7\xce", "a RecordIO file", "name it .rec"),
    (rb".{16}\xde\xc0\xef\xbe", "an LMDB database", "export its images to a directory or to tar shards"),
    (rb"\s*(?:\[\s*)?\{\s*\"", "JSON", "convert it to CSV or Parquet, for example with pandas.read_json"),
)


def reject_unsupported_format(path: str, first_bytes: bytes) -> None:
    """Raise FaceworthError if `first_bytes` begin a file in a known format that is not supported."""
    for pattern, description, conversion in _SIGNATURES:
        if re.match(pattern, first_bytes, re.DOTALL):
            raise FaceworthError(f"{path} is {description}, a format that is not supported here; {conversion}")
