"""Reading a synthetic data set's images, and writing them into archives."""

import io
import tarfile
from typing import NamedTuple

from faceworth.readers.images import read_images


class Photo(NamedTuple):
    subject: str
    file_name: str
    data: bytes


def read_photos(dataset):
    """Return the images of the directory of a SyntheticDataset, sorted by path."""
    paths = sorted(dataset.photos.glob("*/*"))
    return [Photo(path.parent.name, path.name, path.read_bytes()) for path in paths]


def read_samples(dataset, path, **options):
    """Return the subject and the bytes, or the error message, of each sample of the input `path`."""
    rows = dataset.list_samples(path, **options).values()
    subjects = [row["subject"] for row in rows]
    images = read_images([row["uri"] for row in rows])
    return list(zip(subjects, images, strict=True))


def write_tar(path, members):
    """Write `members`, which are pairs of a name and bytes, and return `path`."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
