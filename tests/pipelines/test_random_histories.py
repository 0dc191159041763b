"""A model-based test. After any edit, kill or corruption, a rerun gives a clean run's labels or changes nothing."""

import os
import random
import shutil

import pytest

import faceworth
from benchmarks.synthetic import write_crops
from faceworth import FaceworthError
from tests.helpers import read_files, read_rows_by_id
from tests.pipelines.kill_states import record_kill_states

SEED_COUNT = int(os.environ.get("FACEWORTH_TEST_HISTORIES", 2))


class History:
    """The model is the options and the probes' files. `published` is what `read_labels` must return."""

    def __init__(self, dataset, seed):
        self.dataset = dataset
        self.random = random.Random(seed)
        self.options = {}
        self.spare_photos = write_crops(dataset.directory / "spare", 6, 12)
        self.published = dataset.label()
        self.step_count = 0

    def list_probes(self):
        return sorted(self.dataset.photos.glob("*/[!0]*.png"))

    def add_image(self):
        source = self.random.choice(sorted(self.spare_photos.glob("*/[5-9].png")))
        shutil.copy(source, self.dataset.photos / source.relative_to(self.spare_photos))

    def replace_image(self):
        target = self.random.choice(self.list_probes())
        shutil.copy(self.spare_photos / target.parent.name / "11.png", target)

    def truncate_image(self):
        self.random.choice(self.list_probes()).write_bytes(b"\x89PNG")

    def remove_images(self):
        for path in self.random.sample(self.list_probes(), self.random.choice([1, 5])):
            path.unlink()

    def change_option(self):
        self.options |= self.random.choice([{"scale": "minmax"}, {"seed": 1}, {"write_scores": True}])

    def corrupt_file(self):
        directory = self.dataset.output_directory
        patterns = ("labels/*", "embeddings/faces-*/*", "embeddings/tiny-*/*", "embeddings/runs/*/gallery/*")
        path = self.random.choice(sorted(directory.glob(self.random.choice(patterns))))
        data = bytearray(path.read_bytes())
        data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
        path.write_bytes(data)
        try:
            assert read_rows_by_id(directory) == self.published
        except FaceworthError as error:
            assert path.name in str(error)

    def kill_run(self):
        dataset = self.dataset
        kill_index = self.random.randrange(1, 90)
        self.add_image()
        states = dataset.directory / f"killed-{self.step_count}"
        with record_kill_states(dataset.output_directory, states, kill_index.__eq__) as copies:
            new_labels = dataset.label(**self.options, allow_removal=True)
        for copy in copies:
            shutil.rmtree(dataset.output_directory)
            copy.rename(dataset.output_directory)
        try:
            labels = read_rows_by_id(dataset.output_directory)
            assert labels in (self.published, new_labels)
            self.published = labels
        except FaceworthError as error:
            assert "corrupt" in str(error)

    def rerun_and_check(self):
        dataset = self.dataset
        self.step_count = self.step_count + 1
        expected = dataset.label(out=dataset.directory / f"clean-{self.step_count}", **self.options)
        try:
            actual = dataset.label(**self.options)
        except FaceworthError as error:
            usable_ids = [sample_id for sample_id, row in self.published.items() if not row["error"]]
            lost_ids = [sample_id for sample_id in usable_ids if expected.get(sample_id, {"error": 1})["error"]]
            assert "--allow-removal" in str(error)
            assert len(lost_ids) > len(usable_ids) / 10
            files = read_files(dataset.output_directory)
            with pytest.raises(FaceworthError, match="--allow-removal"):
                dataset.label(**self.options)
            assert read_files(dataset.output_directory) == files
            actual = dataset.label(**self.options, allow_removal=True)
        assert actual == {
            name: {key: pytest.approx(value, abs=1e-4) for key, value in row.items()} for name, row in expected.items()
        }
        assert (
            len(list(dataset.output_directory.glob("labels/*")))
            == faceworth.read_run(dataset.output_directory).counts["parts"]
        )
        self.published = actual


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_rerun_equals_a_clean_run_or_changes_nothing(dataset, small_blocks, seed):
    history = History(dataset, seed)
    steps = [history.add_image, history.replace_image, history.truncate_image, history.remove_images]
    steps += [history.change_option, history.corrupt_file, history.corrupt_file, history.kill_run]
    history.random.shuffle(steps)
    for first, second in zip(steps[::2], steps[1::2], strict=True):
        first()
        second()
        history.rerun_and_check()
