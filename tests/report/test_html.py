import csv
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy.stats import spearmanr

from faceworth.cli import main
from faceworth.report import plots
from tests.helpers import SyntheticDataset, require_resource

MARKUP = "<img src=x onerror=\"document.title='run'\">$x^$"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    dataset = SyntheticDataset(tmp_path_factory.mktemp("page"), subject_count=30, images_per_subject=6)
    lines = [["sample_id", "subject", "uri", "role", MARKUP]]
    for path in sorted(dataset.photos.glob("*/*")):
        role = "probe" if int(path.stem) else "reference"
        lines.append([MARKUP + path.parent.name + path.stem, MARKUP + path.parent.name, path, role, MARKUP])
    lines[2][1] = lines[-1][1]
    with open(dataset.directory / "m.csv", "w") as file:
        csv.writer(file).writerows(lines)
    dataset.label(dataset.directory / "m.csv", references=[], report=True, slices=MARKUP)
    return dataset.output_directory


def test_report_renders_offline_and_escapes_user_text(output_directory):
    browser = require_resource(shutil.which("chromium") or shutil.which("google-chrome"), "no Chromium on the PATH")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((output_directory / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.title() == "faceworth: m"
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) >= 8
        assert min(widths) > 200
        assert page.locator("#probe-probe").bounding_box()["y"] < page.locator("#probe-reference").bounding_box()["y"]
        assert page.get_by_role("row").filter(has_text=f"{MARKUP}0001").get_by_text("wrong_subject").is_visible()
        assert page.get_by_role("columnheader", name=MARKUP).is_visible()
        for width in (1200, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_thumbnails_are_opt_in_and_plots_can_be_saved(output_directory, tmp_path):
    output_directory = shutil.copytree(output_directory, tmp_path / "out")
    assert "data:image/jpeg" not in (output_directory / "report.html").read_text()
    assert main(["report", str(output_directory), "--thumbnails", "--plots", str(tmp_path)]) == 0
    assert "data:image/jpeg" in (output_directory / "report.html").read_text()
    assert "utility_tiny" in ElementTree.parse(tmp_path / "probe-probe-fnmr.svg").getroot().itertext()
    assert main(["report", str(output_directory), "--plots", str(tmp_path), "--plot-format=pdf"]) == 0
    assert (tmp_path / "labels.pdf").read_bytes().startswith(b"%PDF")


def test_rank_correlation_equals_scipy():
    x, y = np.random.default_rng(0).integers(0, 9, (2, 200))
    assert plots._compute_spearman(x, x + y) == pytest.approx(spearmanr(x, x + y).statistic)
