import signal
import subprocess

import pytest

from tests.helpers import FACEWORTH, SyntheticDataset, read_rows_by_id, run_cli, wait_until


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("large_dataset"), subject_count=70, images_per_subject=50)
    return dataset, dataset.label()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_run_resumes_to_the_same_labels(large_dataset, tmp_path, signal_number):
    dataset, expected = large_dataset
    arguments = dataset.format_arguments("--no-report", out=tmp_path)
    process = subprocess.Popen(
        [*FACEWORTH, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell would ignore it.
    )
    wait_until(lambda: list(tmp_path.glob("embeddings/tiny-*/*.parquet")))
    process.send_signal(signal_number)
    errors = process.communicate(timeout=60)[1]
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("embeddings/tiny-*/*.parquet")}
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert "Traceback" not in errors
    assert len(modification_times) < len(list(dataset.output_directory.glob("embeddings/tiny-*/*.parquet"))) / 2

    assert run_cli(*arguments).returncode == 0
    assert read_rows_by_id(tmp_path) == expected
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
