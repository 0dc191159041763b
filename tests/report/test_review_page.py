"""The review page in Chromium, from the keys to the corrected labels."""

import csv
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import faceworth
from faceworth.cli import main
from tests.helpers import SyntheticDataset, read_rows_by_id

# A formula in a spreadsheet, markup in a page, and separators in a CSV file
PREFIX = '=1+1</script><img src=x onerror="document.title=1">, é; '
SUBJECT_COUNT = 30
IMAGES_PER_SUBJECT = 8
MISFILED_PHOTOS = {"001/1": "002", "003/1": "004"}  # The photo, and the subject that it is filed under
STRANGER_PHOTOS = {"029/1": "005"}  # The other photos of 029 are not in the input.
ALIAS_PHOTOS = {"006/5": "alias-6", "006/6": "alias-6", "007/5": "alias-7", "007/6": "alias-7", "007/7": "alias-7"}


@pytest.fixture(scope="module")
def noisy_dataset(tmp_path_factory):
    """A labelled run with three photos of other people, two duplicate subjects, and PREFIX in every name."""
    dataset = SyntheticDataset(tmp_path_factory.mktemp("review"), SUBJECT_COUNT, IMAGES_PER_SUBJECT)
    planted_subjects = MISFILED_PHOTOS | STRANGER_PHOTOS | ALIAS_PHOTOS
    manifest = dataset.directory / "noisy set.csv"
    with open(manifest, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sample_id", "subject", "uri"])
        for path in sorted(dataset.photos.glob("*/*")):
            name = f"{path.parent.name}/{path.stem}"
            subject = planted_subjects.get(name, path.parent.name)
            if subject != "029":
                writer.writerow([PREFIX + name, PREFIX + subject, path])
    dataset.label(manifest, references=["*/0", "*006/5", "*007/5"])
    return dataset


@pytest.fixture
def output_directory(noisy_dataset, tmp_path):
    return shutil.copytree(noisy_dataset.output_directory, tmp_path / "out")


@pytest.fixture
def page(browser):
    """An empty tab with its own storage. The test fails on a script error or a violation of the page's policy."""
    context = browser.new_context(offline=True)
    page = context.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    yield page
    context.close()
    assert errors == []


def open_review(page, output_directory, **options):
    path = output_directory.parent / "review.html"
    faceworth.review(output_directory, path, **options)
    page.goto(path.as_uri())


def get_current_row(page):
    return page.locator("article[aria-current=true]")


def press_in_row(page, name, key):
    """Select the row of the suspect photo or of the pair with `name`, and press `key`."""
    row = page.locator("article").filter(has=page.get_by_text(PREFIX + name, exact=True))
    row.locator(".suspect, .question").click()
    page.keyboard.press(key)


def save_table(page, path):
    """Return the saved rows, as {sample_id: (action, subject)} without the guarded PREFIX."""
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    assert page.locator("#label-command").text_content().endswith(f"/{download.value.suggested_filename}")
    page.keyboard.press("Escape")
    with open(path, encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["dataset", "sample_id", "action", "subject"]
    table = {}
    for _, sample_id, action, subject in rows:
        table[sample_id.removeprefix(f"'{PREFIX}")] = (action, subject.removeprefix(f"'{PREFIX}"))
    assert len(table) == len(rows)
    return table


def run_printed_command(page, table_path):
    """Run the command that the page has printed, with `table_path` in place of the download's."""
    program, *arguments, _ = shlex.split(page.locator("#label-command").text_content())
    assert program == "faceworth"
    assert main([*arguments, str(table_path)]) == 0


def read_rows_by_name(output_directory):
    return {sample_id.removeprefix(PREFIX): row for sample_id, row in read_rows_by_id(output_directory).items()}


def rewrite_labels(output_directory, rows):
    (path,) = output_directory.glob("labels/*.parquet")
    schema = pq.read_schema(path).remove_metadata()
    pq.write_table(pa.Table.from_pylist(rows, schema), path)


def test_page_shows_each_suspect_between_both_subjects_and_makes_no_request(page, output_directory):
    open_review(page, output_directory)
    assert [request.url for request in page.requests() if not request.url.startswith("data:")] == [page.url]
    assert page.title() == "faceworth review: noisy set"

    labels = read_rows_by_name(output_directory)
    names = sorted(MISFILED_PHOTOS | STRANGER_PHOTOS, key=lambda name: -labels[name]["subject_similarity"])
    assert page.locator(".suspect .name").all_inner_texts() == [PREFIX + name for name in names]
    panels = page.locator("article.photo").nth(names.index("001/1")).locator(".subject")
    for panel, subject in zip(panels.all(), ["002", "001"], strict=True):
        assert panel.locator("h2 .name").inner_text() == PREFIX + subject
        assert panel.locator("img").first.get_attribute("alt") == f"{PREFIX}{subject}/0"
        assert panel.locator("figcaption").all_inner_texts() == ["reference", "probe", "probe"]
    pair_names = page.locator("article.pair h2 .name").all_inner_texts()
    assert pair_names == [PREFIX + name for name in ("alias-6", "006", "alias-7", "007")]
    assert set(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")) == {112}

    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_keys_correct_the_labels_and_a_second_review_keeps_the_first(page, output_directory, tmp_path):
    open_review(page, output_directory)
    press_in_row(page, "001/1", "m")
    press_in_row(page, "029/1", "d")
    press_in_row(page, "alias-6", "m")
    first_table = save_table(page, tmp_path / "first.csv")
    assert first_table == {
        "001/1": ("move", "001"),
        "029/1": ("drop", ""),
        "006/5": ("move", "006"),
        "006/6": ("move", "006"),
    }
    run_printed_command(page, tmp_path / "first.csv")

    open_review(page, output_directory)
    assert page.locator("#progress").inner_text() == "0 of 2 decided"
    page.keyboard.press("k")
    page.keyboard.press("k")
    kept_names = ["003/1", *(f"007/{index}" for index in range(IMAGES_PER_SUBJECT))]
    assert save_table(page, tmp_path / "second.csv") == first_table | dict.fromkeys(kept_names, ("keep", ""))
    run_printed_command(page, tmp_path / "second.csv")

    labels = read_rows_by_name(output_directory)
    assert [name for name, row in labels.items() if row["flags"]] == []
    assert labels["029/1"]["status"] == "excluded"
    for name, subject in {"001/1": "001", "003/1": "004", "006/6": "006", "007/6": "alias-7"}.items():
        assert labels[name]["subject"] == PREFIX + subject
    open_review(page, output_directory)
    assert page.get_by_text("Nothing to review").is_visible()


def test_decisions_and_undo_survive_a_reload(page, output_directory, tmp_path):
    open_review(page, output_directory)
    for key in ("d", "k", "ArrowUp", "d"):
        page.keyboard.press(key)
    page.reload()
    assert page.locator(".decision").all_inner_texts() == ["Dropped", "Dropped", "", "", ""]
    assert page.locator("article").nth(2).get_attribute("aria-current") == "true"

    page.keyboard.press("u")
    assert get_current_row(page).locator(".decision").inner_text() == "Kept"
    page.keyboard.press("c")
    assert page.locator("#progress").inner_text() == "1 of 5 decided"
    page.keyboard.press("Control+z")
    assert page.locator("#progress").inner_text() == "2 of 5 decided"
    for _ in range(3):
        page.keyboard.press("u")
    assert save_table(page, tmp_path / "table.csv") == {}


def test_decisions_belong_to_one_run_and_reach_its_other_tabs(page, output_directory):
    open_review(page, output_directory)
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    page.keyboard.press("d")
    other_tab.get_by_text("1 of 5 decided").wait_for()

    record_path = output_directory / "run.json"
    run_id = faceworth.read_run(output_directory).id
    record_path.write_text(record_path.read_text().replace(run_id, "0123456789ab"))
    (labels_path,) = output_directory.glob("labels/*.parquet")
    labels_path.rename(labels_path.with_name(labels_path.name.replace(run_id, "0123456789ab")))
    open_review(page, output_directory)
    assert page.locator("#progress").inner_text() == "0 of 5 decided"


def test_held_key_decides_only_one_row(page, output_directory):
    open_review(page, output_directory)
    for _ in range(3):
        page.keyboard.down("d")
    assert page.locator("#progress").inner_text() == "1 of 5 decided"


def test_move_to_a_typed_subject_follows_that_subjects_merge(page, output_directory, tmp_path):
    open_review(page, output_directory)
    press_in_row(page, "029/1", "m")  # It resembles no subject, so the page asks for one.
    page.keyboard.type("dumks")  # Outside of the dialog, each of these keys has a function.
    page.keyboard.press("Enter")
    press_in_row(page, "001/1", "t")
    page.locator("#move-subject").fill(PREFIX + "006")
    page.keyboard.press("Enter")
    page.locator("article.pair").first.get_by_role("button", name="← Merge").click()

    expected = {f"006/{index}": ("move", "alias-6") for index in (0, 1, 2, 3, 4, 7)}
    expected |= {"029/1": ("move", "dumks"), "001/1": ("move", "alias-6")}
    assert save_table(page, tmp_path / "table.csv") == expected


def add_aliases(output_directory):
    """Flag the subjects 002 and 004, which have one suspect photo each, as duplicates of 006."""
    rows = read_rows_by_name(output_directory)
    for row in rows.values():
        if row["subject"] in (PREFIX + "002", PREFIX + "004"):
            if not row["flags"]:
                row.update(resembles_dataset=row["dataset"], resembles_subject=PREFIX + "006")
            row["flags"].append("duplicate_subject")
    rewrite_labels(output_directory, list(rows.values()))


def test_merge_moves_a_suspect_photo_only_once_it_is_kept(page, output_directory, tmp_path):
    add_aliases(output_directory)
    open_review(page, output_directory)
    page.locator("article.pair").filter(has_text=PREFIX + "002").get_by_role("button", name="← Merge").click()
    expected = {f"002/{index}": ("move", "006") for index in range(IMAGES_PER_SUBJECT)}
    assert save_table(page, tmp_path / "table.csv") == expected
    press_in_row(page, "001/1", "k")
    assert save_table(page, tmp_path / "table.csv") == expected | {"001/1": ("move", "006")}


def test_chained_merges_end_in_one_subject(page, output_directory, tmp_path):
    add_aliases(output_directory)
    open_review(page, output_directory)
    press_in_row(page, "001/1", "d")
    pairs = page.locator("article.pair")
    pairs.filter(has_text=PREFIX + "alias-6").get_by_role("button", name="Merge →").click()
    pairs.filter(has_text=PREFIX + "002").get_by_role("button", name="Merge →").click()
    pairs.filter(has_text=PREFIX + "004").get_by_role("button", name="Different people").click()

    expected = {f"006/{index}": ("move", "002") for index in range(IMAGES_PER_SUBJECT)}
    expected |= {f"004/{index}": ("keep", "") for index in range(IMAGES_PER_SUBJECT)}  # Not its suspect, 003/1
    expected |= {f"002/{index}": ("keep", "") for index in range(IMAGES_PER_SUBJECT)}
    assert save_table(page, tmp_path / "table.csv") == expected | {"001/1": ("drop", "")}


def test_move_into_another_data_set_names_that_data_set(page, output_directory, tmp_path):
    rows = read_rows_by_name(output_directory)
    rows["001/1"]["resembles_dataset"] = "other"
    rewrite_labels(output_directory, list(rows.values()))
    open_review(page, output_directory)
    press_in_row(page, "001/1", "m")
    with page.expect_download() as download:
        page.locator("#save").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["dataset"], row["subject"], row["subject_dataset"]) == ("noisy set", f"'{PREFIX}001", "other")


def test_page_of_5000_suspects_renders_20_and_states_what_it_omits(page, output_directory):
    template = read_rows_by_name(output_directory)["001/1"]
    rows = []
    for index in reversed(range(5003)):
        rows.append(
            template | {"sample_id": str(index), "uri": "/missing.png", "subject_similarity": 0.4 - index / 1e4}
        )
    rewrite_labels(output_directory, rows)
    open_review(page, output_directory)
    assert "3 of 5,003 suspect photos" in page.locator("#omitted").inner_text()
    assert page.locator(".suspect .name").all_inner_texts() == [str(index) for index in range(20)]
    assert page.locator(".suspect .placeholder").count() == 20

    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("d")
    assert get_current_row(page).locator(".suspect .name").inner_text() == "20"
    assert page.locator("#page-position").inner_text() == "Rows 21 to 40 of 5,000"
    assert page.locator("article").count() == 20


def test_page_warns_and_still_saves_if_the_browser_refuses_storage(page, output_directory, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('quota'); };")
    open_review(page, output_directory)
    assert page.locator("#storage-error").is_hidden()
    press_in_row(page, "029/1", "d")
    assert page.locator("#storage-error").is_visible()
    assert save_table(page, tmp_path / "table.csv") == {"029/1": ("drop", "")}
