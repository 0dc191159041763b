"""`evaluate` and `report` on a run with images, from which `--corrections` has dropped two."""

import json

import numpy as np
import onnx.parser
import pytest
from PIL import Image

import faceworth
from faceworth.cli import main
from faceworth.storage.run_reader import RunReader
from tests.helpers import SyntheticDataset, read_rows_by_id

SUBJECT_COUNT = 9
DROPPED_IDS = ["000/1.png", "001/2.png"]
MEAN_PIXEL_MODEL = """
<ir_version: 7, opset_import: ["" : 13]>
mean_pixel (float[N, 3, 112, 112] image) => (float[N] quality) {
    quality = ReduceMean<axes = [1, 2, 3], keepdims = 0>(image)
}
"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("evaluate"), SUBJECT_COUNT, images_per_subject=7)
    corrections_path = dataset.directory / "corrections.csv"
    lines = [f"{sample_id},drop," for sample_id in DROPPED_IDS]
    corrections_path.write_text("\n".join(["sample_id,action,subject", *lines]))
    dataset.label(corrections=corrections_path)
    return dataset


def list_sample_ids(dataset, rows):
    sample_ids = list(read_rows_by_id(dataset.output_directory))
    return [sample_ids[index] for index in rows["_row"].to_pylist()]


@pytest.mark.parametrize("options", [[], ["--keep-flagged"]])
def test_excluded_rows_are_counted_and_never_evaluated(dataset, tmp_path, capsys, options):
    assert main(["evaluate", str(dataset.output_directory), f"--json={tmp_path}/edc.json", *options]) == 0
    assert "Left out 2 probes that --corrections dropped." in capsys.readouterr().out
    document = json.loads((tmp_path / "edc.json").read_text())
    assert document["exclusions"] == [{"unit": "probe", "reason": "excluded", "count": 2}]
    assert document["thresholds"][0]["mated_count"] == 7 * 15 + 2 * 10  # Of six probes, and of five


def test_listed_pair_with_an_excluded_image_is_left_out(dataset, tmp_path):
    (tmp_path / "pairs.txt").write_text("000/1.png 000/2.png 1\n002/1.png 001/2.png 0\n000/2.png 000/3.png 1\n")
    evaluation = faceworth.evaluate(dataset.output_directory, pairs=tmp_path / "pairs.txt", keep_flagged=True)
    assert evaluation.exclusions == {("pair", "excluded"): 2}
    assert list_sample_ids(dataset, evaluation.images) == ["000/2.png", "000/3.png"]


def test_sample_of_subjects_has_no_excluded_row(dataset):
    reader = RunReader.open(dataset.output_directory, "a test")
    limits = {"max_rows": 100, "max_per_subject": 100}
    rows, match_count = reader.sample_subjects([], lambda labels: np.ones(len(labels), bool), **limits, seed=0)
    expected_ids = read_rows_by_id(dataset.output_directory).keys() - DROPPED_IDS
    assert set(list_sample_ids(dataset, rows)) == expected_ids
    assert match_count == len(expected_ids)


def test_report_shows_the_pauc_of_a_model(dataset, tmp_path):
    onnx.save(onnx.parser.parse_model(MEAN_PIXEL_MODEL), tmp_path / "mean.onnx")
    lines = []
    for path in dataset.photos.glob("*/*.png"):
        lines.append(f"{path},{np.mean(Image.open(path))}")
    (tmp_path / "means.csv").write_text("\n".join(lines))
    evaluation = faceworth.evaluate(dataset.output_directory, {"expected": tmp_path / "means.csv"})
    expected_entry = evaluation.get_pauc_table("probe-probe")["expected"][0]
    assert expected_entry.pauc_normalised > 0

    options = [f"--model=mean_pixel={tmp_path}/mean.onnx", "--device=cpu", "--curve=mean_pixel"]
    assert main(["report", str(dataset.output_directory), *options]) == 0
    html = (dataset.output_directory / "report.html").read_text()
    table = html.partition('id="probe-probe"')[2].partition("</table>")[0]
    (model_row,) = [row for row in table.split("</tr>") if "mean_pixel" in row]
    assert f"{expected_entry.pauc_normalised:.3f}" in model_row
    assert "mean_pixel: it records no training subjects" in html
