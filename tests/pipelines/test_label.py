"""The shape of the graph."""

import itertools
from contextlib import contextmanager

import apache_beam as beam
import pytest
from apache_beam.pipeline import PipelineVisitor
from apache_beam.typehints import typehints
from apache_beam.typehints.decorators import TypeCheckError

import faceworth
from faceworth.schemas.run import Run
from faceworth.schemas.stages import CalibratedRun, EmbeddedRun, GalleryRun, Plan
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.transforms import EmbedFaces, GatherReferences, PlanRun, ScoreProbes, WriteLabels
from faceworth.transforms.fan_out import TaskFn
from tests.helpers import label_embeddings, make_embedding_rows
from tests.transforms.helpers import create_pipeline, open_embeddings_job

STAGE_INPUTS = {EmbedFaces: Plan, GatherReferences: EmbeddedRun, ScoreProbes: GalleryRun, WriteLabels: CalibratedRun}


def test_each_stage_accepts_only_the_output_of_the_previous_stage(tmp_path):
    with open_embeddings_job(make_embedding_rows(), tmp_path) as job:
        outputs = [create_pipeline() | PlanRun(job)]
        for stage in STAGE_INPUTS:
            outputs.append(outputs[-1] | stage())
    assert [output.element_type for output in outputs] == [*STAGE_INPUTS.values(), Run]
    for index, (output, stage) in enumerate(itertools.product(outputs, STAGE_INPUTS)):
        if output.element_type is not STAGE_INPUTS[stage]:
            with pytest.raises(TypeCheckError):
                _ = output | f"Invalid{index}" >> stage()


def test_every_edge_has_a_type_and_beam_ignores_no_hint(dataset, caplog):
    untyped_steps = []

    class Visitor(PipelineVisitor):
        def visit_transform(self, node):
            if isinstance(node.transform, beam.ParDo) and node.outputs[next(iter(node.outputs))].element_type in (
                None,
                typehints.Any,
            ):
                untyped_steps.append(node.full_label)

    with faceworth.open_job(dataset.photos, dataset.output_directory, **dataset.options) as job:
        pipeline = create_pipeline()
        _ = pipeline | faceworth.LabelFaces(job)
    pipeline.visit(Visitor())
    assert untyped_steps == []
    assert caplog.text == ""


def test_no_task_reads_the_embeddings_of_more_than_one_partition(tmp_path, small_partitions, monkeypatch):
    """Each partition of a manifest of embeddings is one block. The identity model samples outside a task."""
    read_embeddings = EmbeddingStore.read_embeddings
    track_task = TaskFn.track_task
    blocks_by_task = {}
    current_task = [None]

    def record_read(store, table, block_name):
        blocks_by_task.setdefault(current_task[0], set()).add(block_name)
        return read_embeddings(store, table, block_name)

    @contextmanager
    def record_task(task_fn, *args):
        current_task[0] = object()
        with track_task(task_fn, *args):
            yield
        current_task[0] = None

    monkeypatch.setattr(EmbeddingStore, "read_embeddings", record_read)
    monkeypatch.setattr(TaskFn, "track_task", record_task)
    label_embeddings(make_embedding_rows(), tmp_path, beam_options=["--direct_num_workers=1"])
    del blocks_by_task[None]
    assert len(set.union(*blocks_by_task.values())) > 6
    assert set(map(len, blocks_by_task.values())) == {1}
