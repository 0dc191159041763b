import apache_beam as beam
import pytest

import faceworth
from faceworth import FaceworthError
from faceworth.schemas.stages import InputCounts
from faceworth.transforms import PlanRun
from tests.transforms.helpers import collect_elements, create_pipeline, run_stages


def open_dataset_job(dataset):
    return faceworth.open_job(dataset.photos, dataset.output_directory, report=False, **dataset.options)


def test_first_plan_has_every_block_pending_and_stores_no_embedding(dataset, small_blocks):
    with open_dataset_job(dataset) as job:
        plan = run_stages(job, PlanRun)
    assert plan.counts == InputCounts(30, 6, 6, 0, plan.counts.notes)
    assert plan.pending_blocks == plan.partitions[0].blocks
    assert sum(block.row_count for block in plan.pending_blocks) == plan.pending_image_count == 30
    assert [path.name for path in (dataset.output_directory / "embeddings").iterdir()] == ["runs"]


def test_plan_is_omitted_until_an_image_changes(dataset, small_blocks):
    dataset.label()
    with open_dataset_job(dataset) as job:
        assert collect_elements(create_pipeline() | PlanRun(job)) == []
    run_id = faceworth.read_run(dataset.output_directory).id
    assert [path.name for path in dataset.output_directory.glob("embeddings/runs/*")] == [run_id]

    (dataset.photos / "003/2.png").touch()
    with open_dataset_job(dataset) as job:
        (block,) = run_stages(job, PlanRun).pending_blocks
    assert block.offset <= 17 < block.offset + block.row_count
    assert len(block.reusable_blocks) == 1


def test_source_that_does_not_suit_the_job_fails_when_the_graph_is_built(dataset):
    with open_dataset_job(dataset) as job, pytest.raises(FaceworthError, match=r"open_job\(None"):
        _ = create_pipeline() | beam.Create([{}]) | PlanRun(job)
    with faceworth.open_job(None, dataset.output_directory) as job:
        with pytest.raises(FaceworthError, match="PCollection"):
            _ = create_pipeline() | PlanRun(job)
        with pytest.raises(FaceworthError, match="bounded"):
            _ = beam.PCollection(create_pipeline(), is_bounded=False) | PlanRun(job)
