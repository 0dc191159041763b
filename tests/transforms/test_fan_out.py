import gc
import weakref
from collections import Counter

import apache_beam as beam
import numpy as np
from apache_beam.utils.shared import Shared

from faceworth.schemas.stages import LabelCounts
from faceworth.transforms.fan_out import DistributeTasks, MergeFn, TaskFn
from tests.transforms.helpers import apply_transform


def test_distribute_tasks_keeps_every_element():
    assert sorted(apply_transform(DistributeTasks(), *range(50), 7)) == sorted([*range(50), 7])


def test_merge_fn_adds_records():
    counts = [LabelCounts(Counter({("band", band): 1})) for band in "aabca"]
    (total,) = apply_transform(beam.CombineGlobally(MergeFn(LabelCounts)), *counts)
    assert total.row_counts == {("band", "a"): 3, ("band", "b"): 1, ("band", "c"): 1}


def test_shared_value_is_loaded_once_and_freed_before_the_next_stage_loads():
    first_stage = TaskFn()
    second_stage = TaskFn()
    references = []

    def load_value():
        gc.collect()
        assert all(reference() is None for reference in references)
        value = np.zeros(1)
        references.append(weakref.ref(value))
        return value

    for task_fn in (first_stage, second_stage):
        task_fn.setup()
        for _ in range(3):
            task_fn.start_bundle()
            task_fn.load_shared(load_value)
            task_fn.finish_bundle()
    assert [reference() is None for reference in references] == [True, False]
    second_stage.teardown()
    assert references[1]() is None


def test_teardown_of_one_instance_keeps_the_value_that_another_uses():
    shared = Shared()
    first = TaskFn(shared)
    second = TaskFn(shared)
    for task_fn in (first, second):
        task_fn.setup()
        task_fn.start_bundle()
    reference = weakref.ref(first.load_shared(lambda: np.zeros(1)))
    first.finish_bundle()
    first.teardown()
    assert second.load_shared(lambda: np.ones(1)) is reference()
    second.finish_bundle()
    second.teardown()
    assert reference() is None
