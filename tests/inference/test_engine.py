import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.synthetic import write_crops, write_network
from faceworth import FaceworthError
from faceworth.imaging.crops import decode_aligned_crop
from faceworth.imaging.decode import EncodedImage
from faceworth.inference import decode_buffers, engine
from faceworth.inference.loader import ImageLoader
from faceworth.inference.search import ImageTask
from faceworth.models.comparators import NeuralComparator
from faceworth.readers.images import read_images
from faceworth.schemas.job import NO_DETECTOR, ModelSet
from tests.helpers import wait_until
from tests.inference.helpers import FLOAT32, create_spec, write_scaled_network


def embed_paths(paths, comparator, detector=NO_DETECTOR):
    with ExitStack() as resources:
        started = engine.start_engine(FLOAT32, ModelSet(detector, [comparator]), read_images, resources)
        return started.embed_images([ImageTask(str(path)) for path in paths], started.dimensions)


def test_large_images_are_decoded_within_the_memory_budget(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.tif" for index in range(12)]
    spec = create_spec(write_network(tmp_path / "x.onnx"))
    for index, path in enumerate(paths):
        if index % 3 == 0:  # A small file with a large image
            Image.new("RGB", (100, 100)).save(path, compression="tiff_lzw")
        else:
            Image.fromarray(np.random.default_rng(index).integers(0, 256, (100, 100, 3), np.uint8)).save(path)
    expected = embed_paths(paths, spec)
    decode = EncodedImage.decode
    active_threads = set()
    peaks = []

    def decode_slowly(image, *arguments):
        active_threads.add(threading.get_ident())
        time.sleep(0.02)
        peaks.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return decode(image, *arguments)

    monkeypatch.setattr(EncodedImage, "decode", decode_slowly)
    # Each image needs 120 to 150 kB, and a buffer has room for two pyramids.
    limits = {
        "_UNRESERVED_BYTES": 10_000,
        "_MEMORY_BUDGET_BYTES": 200_000,
        "_MAX_CHUNK_ROWS": 4,
        "_CHUNK_ROW_MULTIPLE": 1,
    }
    for name, value in limits.items():
        monkeypatch.setattr(engine, name, value)
    monkeypatch.setattr(decode_buffers, "DECODE_BUFFER_BYTES", 80_000)
    actual = embed_paths(paths, spec)
    assert peaks == [1] * len(paths)
    assert actual.digests == expected.digests
    np.testing.assert_allclose(actual.results.embeddings, expected.results.embeddings, atol=1e-5)


def test_embedded_crop_is_the_one_that_the_stored_face_gives(data_directory, real_models, tmp_path, monkeypatch):
    """Through the preview, a finer region, a refinement, and the larger canvases."""
    photo = Image.open(next((data_directory / "data/lfw").rglob("*.jpg")))
    crops = []
    embed_crops = NeuralComparator.embed_crops

    def record_crops(comparator, new_crops):
        crops.extend(new_crops)
        return embed_crops(comparator, new_crops)

    monkeypatch.setattr(NeuralComparator, "embed_crops", record_crops)
    for side, photo_side in ((250, 250), (1100, 1000), (2100, 900), (900, 250), (2400, 150)):
        canvas = Image.new("RGB", (side, side), "grey")
        canvas.paste(photo.resize((photo_side, photo_side)), ((side - photo_side) // 2,) * 2)
        path = tmp_path / f"{side}.jpg"
        canvas.save(path)
        detector = create_spec(real_models["detector"], "scrfd")
        (face,) = embed_paths([path], create_spec(real_models["comparators"]["arcface"]), detector).results.faces
        assert np.abs(face[:4] - side / 2).max() < photo_side / 2
        np.testing.assert_array_equal(crops.pop(), decode_aligned_crop(path.read_bytes(), face))
        assert not crops


def test_network_that_returns_nan_is_an_error(tmp_path):
    with pytest.raises(FaceworthError, match="NaN or infinite.*0.png"):
        embed_paths(write_crops(tmp_path, 1, 1).glob("*/*.png"), write_scaled_network(tmp_path / "x.onnx", np.nan))


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_dead_decoding_process_is_an_error():
    loader = ImageLoader(kill_process, has_detector=False)
    with ExitStack() as resources, pytest.raises(FaceworthError, match="decoding process died"):
        (buffer,) = decode_buffers.start_decoding_processes(loader, 1, 1, resources)
        buffer.load_images(loader, [ImageTask("x")], 1)


def test_decoding_processes_end_with_a_killed_parent():
    script = """
from contextlib import ExitStack
from faceworth.readers.images import read_images
from faceworth.inference import decode_buffers
loader = decode_buffers.ImageLoader(read_images, False)
resources = ExitStack()
decode_buffers.start_decoding_processes(loader, 1, 1, resources)[0].load_images(loader, [], 1)
print(flush=True)
input()
"""
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = set(parent.children())
        parent.kill()
    assert children
    wait_until(lambda: not children & {p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}, 30)
