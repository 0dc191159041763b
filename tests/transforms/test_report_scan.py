import os
from collections import Counter

import faceworth
from faceworth.commands.report import write_report
from faceworth.report.label_files import LabelFile, read_rows
from faceworth.storage.run_reader import RunReader
from faceworth.transforms import report_scan
from tests.helpers import label_embeddings, make_embedding_rows


def test_parallel_scan_reads_each_file_once_and_gives_the_report_of_a_single_pass(
    tmp_path, small_partitions, monkeypatch
):
    read_counts = Counter()
    read_table = LabelFile.read_table

    def read_and_count(file):
        read_counts[os.path.basename(file.path)] += 1
        return read_table(file)

    with monkeypatch.context() as patch:
        patch.setattr(report_scan, "_MIN_FILES_PER_TASK", 1)
        patch.setattr(LabelFile, "read_table", read_and_count)
        patch.delattr(RunReader, "iter_tables")  # It passes over all files.
        label_embeddings(make_embedding_rows(images_per_subject=6, dimensions=[24]), tmp_path, report=True)
        reader = RunReader.open(tmp_path / "out", "a test")
        assert len(list(report_scan.list_scan_tasks(reader))) > 2
    assert read_counts == Counter(os.listdir(tmp_path / "out/labels"))

    html = (tmp_path / "out/report.html").read_text()
    write_report(tmp_path / "out")
    assert (tmp_path / "out/report.html").read_text() == html

    sample_ids = faceworth.read_labels(tmp_path / "out")["sample_id"]
    assert read_rows(reader, [71, 0, 33])["sample_id"].to_pylist() == sample_ids.take([71, 0, 33]).to_pylist()
