"""What all stages share: distributing a stage's tasks over the workers, and merging their results."""

import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar

import apache_beam as beam
from apache_beam.pvalue import AsSideInput, AsSingleton
from apache_beam.utils.shared import Shared

from faceworth.schemas.job import Job, Partition
from faceworth.schemas.stages import StageResult
from faceworth.storage.progress import ProgressWriter, Stage
from faceworth.transforms import metrics


class DataclassTransform(beam.PTransform):
    """The base class of a PTransform that is a dataclass."""

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)


class DistributeTasks(beam.Reshuffle):
    """A Reshuffle for the global window, which runners may replace with their own as usual.

    It has two DoFns instead of four. Beam spends about 10 ms on each DoFn of a graph, which a small job notices.
    """

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        """Group the tasks by random keys."""
        task_type: Any = tasks.element_type
        add_keys = beam.Map(lambda task: (random.getrandbits(31), task)).with_output_types(tuple[int, task_type])
        remove_keys = beam.FlatMap(lambda group: group[1]).with_output_types(task_type)
        return tasks | "AddKeys" >> add_keys | beam.GroupByKey() | "RemoveKeys" >> remove_keys


@dataclass(eq=False)
class MapTasks(DataclassTransform):
    """A stage result -> the outputs of `task_fn.process(task, result, *side_inputs)` for each of its tasks."""

    list_tasks: Callable[[Any], Iterable[Any]]
    task_fn: beam.DoFn
    task_side_inputs: tuple[AsSideInput, ...] = ()
    accelerator: str | None = None  # A resource hint for `task_fn` alone

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        """List the tasks, distribute them, and run `task_fn` on each."""
        # Runners copy a side input for each thread. It is empty if the output is up to date.
        omit_tasks = beam.Map(lambda result: result.omit_tasks()).with_output_types(results.element_type)
        side_input = AsSingleton(results | "OmitTasks" >> omit_tasks, default_value=None)
        run_tasks = beam.ParDo(self.task_fn, side_input, *self.task_side_inputs)
        return (
            results
            | "ListTasks" >> beam.FlatMap(self.list_tasks)
            | DistributeTasks()
            | "RunTasks" >> add_accelerator(run_tasks, self.accelerator)
        )


def add_accelerator(step: beam.ParDo, accelerator: str | None) -> beam.PTransform:
    """Return `step` with the resource hint `accelerator`, if there is one."""
    if not accelerator:
        return step
    return step.with_resource_hints(accelerator=accelerator)


def list_partitions(result: StageResult) -> Iterable[Partition]:
    """Return the partitions of `result`, as the tasks of a stage."""
    return result.plan.partitions


class MergeFn[T](beam.CombineFn):
    """Merges records with their associative and commutative `+`. `record_type()` is the identity element."""

    def __init__(self, record_type: Callable[[], T]) -> None:
        self._record_type = record_type
        self.with_input_types(record_type).with_output_types(record_type)

    def create_accumulator(self) -> T:
        """Return the identity element."""
        return self._record_type()

    def add_input(self, accumulator: Any, record: Any) -> Any:
        """Return the sum of `accumulator` and `record`."""
        return accumulator + record

    def merge_accumulators(self, accumulators: Iterable[Any]) -> Any:
        """Return the sum of `accumulators`."""
        return reduce(add, accumulators, self._record_type())

    def extract_output(self, accumulator: Any) -> Any:
        """Return the merged record."""
        return accumulator


class _LazyValue:
    """A value that the first thread to need it loads for all threads of a process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None
        self._users: weakref.WeakSet[object] = weakref.WeakSet()

    def retain(self, user: object) -> None:
        """Keep the value until `user` releases it. Idempotent."""
        with self.lock:
            self._users.add(user)

    def release(self, user: object) -> None:
        """Free the value if `user` was its last user."""
        with self.lock:
            self._users.discard(user)
            if not self._users:
                self.value = None


class TaskFn(beam.DoFn):
    """A DoFn with progress, a latency metric, and one large value that its instances in a process share.

    Beam keeps alive only the last acquired `Shared` object. Each bundle therefore acquires an empty holder before it
    loads the value, which frees the previous stage's. The last instance's `teardown` frees it too.

    Args:
        shared: The handle of the value. DoFns that run concurrently must use the same one.
    """

    stage: ClassVar[Stage]

    def __init__(self, shared: Shared | None = None) -> None:
        self._shared = shared or Shared()

    def setup(self) -> None:
        """Start without progress and without a shared value."""
        self._progress: ProgressWriter | None = None
        self._get_last_holder: Callable[[], _LazyValue | None] = lambda: None

    def start_bundle(self) -> None:
        """Acquire the holder of the shared value."""
        self._holder: _LazyValue = self._shared.acquire(_LazyValue)
        self._holder.retain(self)
        self._get_last_holder = weakref.ref(self._holder)

    def finish_bundle(self) -> None:
        """Drop the strong reference to the holder, so that the next stage's can replace it."""
        del self._holder

    def teardown(self) -> None:
        """Free the shared value if no other instance uses it."""
        holder = self._get_last_holder()
        if holder is not None:
            holder.release(self)

    def load_shared[T](self, load: Callable[[], T]) -> T:
        """Return the result of `load`, calling it only if no instance in this process has done so."""
        with self._holder.lock:
            if self._holder.value is None:
                self._holder.value = load()
            return self._holder.value

    def report_progress(self, job: Job, image_count: int, total_count: int = 0) -> None:
        """Count `image_count` more images. Raises JobCancelledError if the job was cancelled."""
        if self._progress is None:
            self._progress = ProgressWriter(job, self.stage, total_count)
        self._progress.add_images(image_count)

    @contextmanager
    def track_task(self, result: StageResult, image_count: int) -> Iterator[None]:
        """Measure the latency of the enclosed task, and count its images when it ends."""
        self.report_progress(result.job, 0, result.plan.counts.image_count)
        with metrics.measure_latency(self.stage):
            yield
        self.report_progress(result.job, image_count)
