import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from faceworth.imaging.pyramid import OFFSET
from faceworth.inference.batches import ImageBatch, create_requests, create_results
from faceworth.inference.gpu.batcher import Batcher
from tests.helpers import wait_until


class EchoDevice:
    """Returns each image's first pixel as its face count, once `is_running` is set."""

    max_rows = 16
    max_bytes = 200

    def __init__(self):
        self.is_running = threading.Event()
        self.row_counts = []

    def embed_batches(self, batches):
        values = np.concatenate([batch.pixels[batch.requests.levels[:, 0, OFFSET]] for batch in batches])
        self.row_counts.append(len(values))
        self.is_running.wait()
        assert len({batch.canvas_side for batch in batches}) == 1
        assert len(values) <= self.max_rows and sum(len(batch.pixels) for batch in batches) <= self.max_bytes
        if 255 in values:
            raise ValueError("invalid pixel")
        return create_results(len(values), [1])._replace(face_counts=values)


def create_batch(values, image_bytes=2, canvas_side=256):
    requests = create_requests(len(values))
    requests.levels[..., OFFSET] = image_bytes * np.arange(len(values))[:, None]
    return ImageBatch(np.repeat(np.uint8(values), image_bytes), requests, canvas_side, frozenset())


@pytest.mark.parametrize("seed", range(5))
def test_every_row_returns_to_its_submitter(seed):
    random = np.random.default_rng(seed)
    devices = [EchoDevice(), EchoDevice()]
    inputs = [random.integers(0, 255, random.integers(1, 40)) for _ in range(60)]
    batches = [create_batch(values, random.integers(1, 6), random.choice([256, 640])) for values in inputs]
    batcher = Batcher(devices)
    with ThreadPoolExecutor(20) as pool:
        results = pool.map(batcher.embed_batch, batches)
        wait_until(lambda: all(device.row_counts for device in devices))
        for device in devices:
            device.is_running.set()
        assert [result.face_counts.tolist() for result in results] == [values.tolist() for values in inputs]
    batcher.close()


def test_queued_submissions_form_full_batches():
    device = EchoDevice()
    batcher = Batcher([device])
    with ThreadPoolExecutor(20) as pool:
        for busy_thread_count in (1, 2):
            pool.submit(batcher.embed_batch, create_batch([0]))
            wait_until(lambda count=busy_thread_count: len(device.row_counts) == count)
        pool.map(batcher.embed_batch, [create_batch(range(7))] * 16)
        wait_until(lambda: len(batcher._queue) == 16)
        device.is_running.set()
    batcher.close()
    assert device.row_counts == [1, 1, *[16] * 7]


def test_device_error_reaches_the_submitter_and_the_device_continues():
    device = EchoDevice()
    batcher = Batcher([device])
    device.is_running.set()
    with pytest.raises(ValueError, match="invalid pixel"):
        batcher.embed_batch(create_batch([255]))
    assert batcher.embed_batch(create_batch([3])).face_counts.tolist() == [3]
    batcher.close()
