import shutil

import pytest
from PIL import Image

from faceworth.storage import partitions
from tests.helpers import SyntheticDataset


@pytest.fixture(scope="package")
def noisy_run(tmp_path_factory):
    """A data set with one of each defect, labelled into several files. Tests must not change it.

    The subject `alias` is the person `002`, and has a copy of one of that subject's photos.
    """
    dataset = SyntheticDataset(tmp_path_factory.mktemp("noisy"), subject_count=12, images_per_subject=6)
    photos = dataset.photos
    (photos / "001/1.png").rename(photos / "000/mislabelled.png")
    shutil.copy(photos / "003/1.png", photos / "003/repeat.png")
    shutil.copy(photos / "004/0.png", photos / "004/reference copy.png")
    Image.new("L", (1, 1)).save(photos / "000/dot.png")
    (photos / "alias").mkdir()
    (photos / "002/4.png").rename(photos / "alias/0.png")
    (photos / "002/5.png").rename(photos / "alias/1.png")
    shutil.copy(photos / "002/3.png", photos / "alias/copy.png")
    for index in (0, 2, 3, 4, 5):
        (photos / f"011/{index}.png").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitions, "PARTITION_ROWS", (14, 28))
        dataset.rows = dataset.label(augment=1)
    shutil.rmtree(dataset.output_directory / "embeddings")
    return dataset


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("faceworth.exporting.steps.ROWS_PER_SHARD", 17)
