import csv
import shutil
from itertools import combinations
from xml.etree import ElementTree

import pytest

import faceworth
from faceworth.cli import main
from tests.helpers import SyntheticDataset, read_rows_by_id

MARKUP = "<img src=x onerror=\"document.title='run'\">$x^$"
TITLE = "$a_1$ & <b>"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A labelled run with markup in every name, one misfiled photo, and selected references."""
    dataset = SyntheticDataset(tmp_path_factory.mktemp("page"), subject_count=30, images_per_subject=6)
    lines = [["sample_id", "subject", "uri", MARKUP]]
    for path in sorted(dataset.photos.glob("*/*")):
        lines.append([MARKUP + path.parent.name + path.stem, MARKUP + path.parent.name, path, MARKUP])
    lines[2][1] = lines[-1][1]
    manifest = write_csv(dataset.directory / "m.csv", lines)
    dataset.label(manifest, references=[], references_per_subject=1, report=True, slices=[MARKUP, "sharpness"])
    return dataset


@pytest.fixture
def output_directory(dataset, tmp_path):
    return shutil.copytree(dataset.output_directory, tmp_path / "out")


@pytest.fixture(scope="module")
def page(browser, dataset):
    """The report that `label` wrote, in a browser."""
    page = browser.new_page(offline=True)
    page.goto((dataset.output_directory / "report.html").as_uri())
    return page


def write_csv(path, lines):
    with open(path, "w") as file:
        csv.writer(file).writerows(lines)
    return path


def write_pairs(path, sample_ids):
    return write_csv(path, [["image1", "image2"], *combinations(sample_ids, 2)])


def read_texts(svg_path):
    return set(ElementTree.parse(svg_path).getroot().itertext())


def test_report_renders_offline_and_escapes_user_text(page):
    assert [request.url for request in page.requests() if not request.url.startswith("data:")] == [page.url]
    assert page.title() == "faceworth: m"
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 10
    assert min(widths) > 200
    assert page.locator("#probe-probe").bounding_box()["y"] < page.locator("#probe-reference").bounding_box()["y"]
    assert page.get_by_role("row").filter(has_text=f"{MARKUP}0001").get_by_text("wrong_subject").is_visible()
    assert page.get_by_role("columnheader", name=MARKUP).is_visible()
    assert page.get_by_role("columnheader", name="sharpness").is_visible()
    assert "data:image/jpeg" not in page.content()


def test_tables_fit_their_containers_and_the_page_its_window(page):
    for width in (400, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    find_overflows = "elements => elements.map(element => element.scrollWidth > element.clientWidth)"
    assert not any(page.eval_on_selector_all(".scroll, td", find_overflows))


def test_report_shows_the_numbers_and_exclusions_of_evaluate(page, dataset):
    evaluation = faceworth.evaluate(dataset.output_directory)
    assert evaluation.exclusions["probe", "wrong_subject"] == 1
    assert page.locator("#notes li").all_inner_texts() == evaluation.notes
    for quality, areas in evaluation.get_pauc_table("probe-probe").items():
        row = page.locator("#probe-probe tr").filter(has=page.get_by_role("cell", name=quality, exact=True))
        expected = [text for area in areas for text in (area.format_value(), area.format_difference())]
        assert [text.strip() for text in row.locator("td").all_text_contents()] == [quality, *expected]


def test_report_shows_the_thresholds_of_evaluate(page, dataset):
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#thresholds tr").all()[1:]]
    quality = rows[0][0]
    entries = [entry for entry in faceworth.evaluate(dataset.output_directory).thresholds if entry.quality == quality]
    assert [float(row[1]) for row in rows] == [entry.min_quality for entry in entries]
    assert [row[2:] for row in rows] == [[f"{entry.discard:.1%}", f"{entry.fnmr:.2%}"] for entry in entries]


def test_report_with_a_flagged_photo_names_the_review_command(page, dataset):
    assert page.locator("#review code").inner_text() == f"faceworth review {dataset.output_directory} --out review.html"


def test_report_counts_the_selected_references_that_miss_a_limit(page, dataset):
    references = [row for row in read_rows_by_id(dataset.output_directory).values() if row["role"] == "reference"]
    missing_count = len([row for row in references if row["portrait_misses"]])
    assert f"{missing_count} of 30 selected references miss" in page.locator("#portraits").inner_text()


def test_plots_are_saved_as_grids_and_panels_with_the_selected_curves(output_directory, tmp_path):
    sample_ids = list(read_rows_by_id(output_directory))
    scores = write_csv(tmp_path / "scores.csv", [["sample_id", "score"], *zip(sample_ids, range(180), strict=True)])
    arguments = ["report", str(output_directory), "--thumbnails", f"--plots={tmp_path}/plots"]
    arguments += [f"--pairs={write_pairs(tmp_path / 'pairs.csv', sample_ids[:60])}", f"--curve=../A={TITLE}"]
    arguments += [f"--quality=../A={scores}", f"--quality=$a={scores}", "--curve=$a"]
    assert main(arguments) == 0

    assert "data:image/jpeg" in (output_directory / "report.html").read_text()
    plots = tmp_path / "plots"
    for name in ("protocol-fnmr", "protocol-fnmr-tiny-fnmr_0_05", "protocol-images-tiny-eer", "faces-column"):
        texts = read_texts(plots / f"{name}.svg")
        assert {TITLE, "$a"} <= texts
        assert "utility_tiny" not in texts
    assert "Images discarded" in read_texts(plots / "protocol-images-tiny-fmr_0_01.svg")
    assert {TITLE, "m"} <= read_texts(plots / "distributions-_a.svg")
    assert "$a" in read_texts(plots / "distributions-_a-2.svg")
    assert {"0", "59"} <= read_texts(plots / "faces.svg")  # The lowest and the highest score
    assert (plots / "faces.svg").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("plot_format", "signature"), [("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_plots_replace_only_earlier_plots(output_directory, tmp_path, plot_format, signature, capsys):
    pairs = write_pairs(tmp_path / "pairs.csv", list(read_rows_by_id(output_directory))[:12])
    arguments = ["report", str(output_directory), f"--pairs={pairs}", "--curve=utility_tiny"]
    arguments += [f"--plots={tmp_path}", f"--plot-format={plot_format}"]
    assert main(arguments) == 0
    assert (tmp_path / f"labels.{plot_format}").read_bytes().startswith(signature)
    assert not list(tmp_path.glob("faces*"))

    users_file = tmp_path / f"scores-tiny.{plot_format}"
    users_file.write_text("mine")
    assert main(arguments) == 1
    assert f"{users_file} exists" in capsys.readouterr().err
    assert users_file.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--curve=ofiq"], "--curve ofiq is not an evaluated quality: utility_tiny"),
        (["--curve=utility_tiny=Ours", "--curve=serfiq_tiny=Ours"], "same title"),
        (["--slice=age"], "--slice age is not"),
    ],
)
def test_invalid_option_exits_1_and_keeps_the_report(output_directory, options, message, capsys):
    html = (output_directory / "report.html").read_text()
    assert main(["report", str(output_directory), *options]) == 1
    assert message in capsys.readouterr().err
    assert (output_directory / "report.html").read_text() == html


def test_output_of_score_has_a_report_with_pairs(dataset, tmp_path, capsys):
    out = tmp_path / "scored"
    faceworth.score(dataset.photos, out, detector="none", comparators=dataset.options["comparators"])
    assert main(["report", str(out)]) == 1
    assert "pass --pairs" in capsys.readouterr().err

    pairs = combinations(list(read_rows_by_id(out))[:12], 2)
    lines = [[left, right, int(left[:3] == right[:3])] for left, right in pairs]
    path = write_csv(tmp_path / "pairs.csv", [["image1", "image2", "mated"], *lines])
    assert main(["report", str(out), f"--pairs={path}", "--thumbnails"]) == 0
    html = (out / "report.html").read_text()
    assert 'id="protocol"' in html
    assert 'id="examples"' in html
