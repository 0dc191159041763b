"""`faceworth label` through one interface, which then prints when images were completed and the CPU time spent.

python -m benchmarks.traced [--stub-gpu] INTERFACE LABEL_ARGUMENTS...
"""

import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from types import SimpleNamespace

import psutil

from faceworth import cli
from faceworth.cli.parser import parse_arguments
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.progress import ProgressWriter, Stage

INTERFACES = ("cli", "python", "pipeline", "pool", "flink")


class Trace:
    """Records the embedding stage's progress. CPU time is sampled after a quarter of the images, and after the last."""

    def __init__(self) -> None:
        self.completions: list[tuple[float, int]] = []
        self.cpu_samples: list[tuple[float, int, float]] = []  # Time, completed images and CPU seconds
        self._completed_count = 0
        self._lock = threading.Lock()

    def install_hooks(self) -> None:
        add_images = ProgressWriter.add_images
        write_embeddings = EmbeddingStore.write_embeddings

        def record_images(writer: ProgressWriter, image_count: int) -> None:
            add_images(writer, image_count)
            if writer.stage == Stage.EMBEDDING and image_count:
                self._record_completion(image_count, writer.total_count)

        def record_write(*args: object) -> None:
            write_embeddings(*args)
            self.last_write_time = time.time()

        ProgressWriter.add_images = record_images
        EmbeddingStore.write_embeddings = record_write

    def _record_completion(self, image_count: int, total_count: int) -> None:
        with self._lock:
            self.completions.append((time.time(), image_count))
            self._completed_count += image_count
            if self._completed_count >= (total_count if self.cpu_samples else total_count / 4):
                processes = psutil.Process(), *psutil.Process().children(recursive=True)
                cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
                self.cpu_samples.append((time.time(), self._completed_count, cpu_seconds))


def parse_keywords(arguments: Sequence[str]) -> dict[str, object]:
    keywords = parse_arguments(arguments)[1]
    return {"out": keywords.pop("output_directory"), **keywords}


def stub_gpu() -> None:
    """Replace the GPU by a device that returns constants at once. Everything on the host stays as it is."""
    import numpy as np

    from faceworth.inference import engine, hardware
    from faceworth.inference.batches import take_rows
    from faceworth.inference.embedder import FaceEmbedder

    def load_gpus(_gpus, _config, models, *_):
        comparator = SimpleNamespace(dimension=512, runtime=SimpleNamespace(backend="stub", precision="float16"))
        embedder = FaceEmbedder(None, {spec.name: comparator for spec in models.comparators}, {})
        embedder.runtimes = {}
        results = embedder.create_results(256)
        results.faces[:] = np.arange(14)
        results.face_counts[:] = 1
        results.is_complete[:] = True
        results.embeddings[:] = np.random.default_rng(0).choice([-1, 1], results.embeddings.shape) * 512**-0.5

        def embed_batches(batches):
            return take_rows(results, np.arange(sum(len(batch.requests.faces) for batch in batches)))

        return [SimpleNamespace(embedder=embedder, max_rows=256, max_bytes=256 << 20, embed_batches=embed_batches)]

    hardware.list_gpus = engine.require_gpus = lambda: ["stub"]
    sys.modules["faceworth.inference.gpu.loading"] = SimpleNamespace(load_gpus=load_gpus, release_gpu_memory=int)


def run_pipeline(arguments: Sequence[str], uses_worker_pool: bool) -> None:
    """Apply LabelFaces on Beam's local runner: in its thread, or over gRPC in the worker pool that Flink uses."""
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner
    from apache_beam.transforms.environments import ExternalEnvironment

    import faceworth
    from faceworth.runners import worker_pool

    environment = None
    if uses_worker_pool:
        server, port = worker_pool.start_worker_pool("localhost:0")
        environment = ExternalEnvironment(f"localhost:{port}")
    with faceworth.open_job(**parse_keywords(arguments)) as job, beam.Pipeline(FnApiRunner(environment)) as pipeline:
        _ = pipeline | faceworth.LabelFaces(job)


def main(argv: list[str]) -> None:
    if argv[0] == "--stub-gpu":
        stub_gpu()
        del argv[0]
    interface = argv[0]
    arguments = ["label", *argv[1:]]
    trace = Trace()
    trace.install_hooks()
    if interface == "python":
        import faceworth

        faceworth.label(**parse_keywords(arguments))
    elif interface in ("pipeline", "pool"):
        run_pipeline(arguments, interface == "pool")
    else:
        runner = "flink" if interface == "flink" else "direct"
        status = cli.main([*arguments, f"--runner={runner}"])
        if status != 0:
            os._exit(status)
    completions = [*trace.completions, (trace.last_write_time, 0)]  # The stage ends when its last block is stored.
    print(json.dumps({"completions": completions, "cpu_samples": trace.cpu_samples}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
