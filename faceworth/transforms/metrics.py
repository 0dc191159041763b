"""The Beam metrics of a job, which docs/runners.md lists. Beam records them only on a DoFn's own thread."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from apache_beam.metrics import Metrics

from faceworth.storage.progress import Stage

NAMESPACE = "faceworth"


def count_statuses(image_counts: Mapping[str, int]) -> None:
    """Add the number of images with each status to its counter."""
    for status, image_count in image_counts.items():
        Metrics.counter(NAMESPACE, f"images_{status}").inc(image_count)


def count_embeddings(*, embedded_count: int, cache_hit_count: int) -> None:
    """Count the images that were embedded, and those whose stored embeddings were reused."""
    Metrics.counter(NAMESPACE, "images_embedded").inc(embedded_count)
    Metrics.counter(NAMESPACE, "cache_hits").inc(cache_hit_count)


def record_latency(stage: Stage, seconds: float) -> None:
    """Add the duration of one task to its stage's distribution."""
    Metrics.distribution(NAMESPACE, f"{stage}_latency_ms").update(round(1000 * seconds))


@contextmanager
def measure_latency(stage: Stage) -> Iterator[None]:
    """Record the duration of the enclosed task."""
    start_time = time.perf_counter()
    yield
    record_latency(stage, time.perf_counter() - start_time)
