import re

from faceworth.cli import main


def test_edited_reference_list_is_used_and_never_overwritten(dataset):
    path = dataset.directory / "references.csv"
    models = ["--detector=none", f"--comparator=tiny={dataset.network}"]
    arguments = ["references", str(dataset.photos), f"--out={path}", *models]
    (dataset.photos / "001/2.png").replace(dataset.photos / "004/4.png")
    assert main(arguments) == 0
    sheet = (dataset.directory / "references-contact-sheet.html").read_text()
    assert (sheet.count("<b>reference"), sheet.count(">runner-up")) == (6, 12)
    assert re.search(r"<h3>(\d+).*?wrong_subject", sheet)[1] == re.search(r"<h3>(\d+)", sheet)[1] == "004"
    selected = re.findall(r"\d{3}/\d\.png", text := path.read_text())
    edited = ["000/2.png" if selected[0] == "000/3.png" else "000/3.png", *selected[1:]]
    path.write_text(text.replace(selected[0], edited[0]))
    assert main(arguments) == 1
    labels = dataset.label(references=[], reference_list=path)
    assert [sample_id for sample_id, row in labels.items() if row["reference_origin"] == "given"] == edited
