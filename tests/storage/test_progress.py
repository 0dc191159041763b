import pytest

import faceworth
from faceworth.schemas.errors import JobCancelledError
from faceworth.storage.progress import Progress, ProgressReader, ProgressWriter, Stage


@pytest.fixture(autouse=True)
def _update_immediately(monkeypatch):
    monkeypatch.setattr("faceworth.storage.progress.get_update_interval", lambda job: 0)


def test_reader_sums_the_writers_of_the_last_stage(tmp_path):
    with faceworth.open_job(None, tmp_path) as job:
        reader = ProgressReader(job)
        assert reader.read_progress() is None
        ProgressWriter(job, Stage.LISTING).add_images(100)
        assert reader.read_progress() == Progress(Stage.LISTING, 100, 0)
        writers = [ProgressWriter(job, Stage.EMBEDDING, 100) for _ in range(2)]
        for writer, image_count, expected in zip(writers * 2, (9, 20, 30, 70), (9, 29, 59, 100), strict=True):
            writer.add_images(image_count)
            assert reader.read_progress() == Progress(Stage.EMBEDDING, expected, 100)


def test_interrupted_launcher_stops_its_workers(tmp_path):
    with pytest.raises(KeyboardInterrupt), faceworth.open_job(None, tmp_path) as job:
        writer = ProgressWriter(job, Stage.SCORING)
        writer.add_images(1)
        raise KeyboardInterrupt
    with pytest.raises(JobCancelledError):
        writer.add_images(1)
