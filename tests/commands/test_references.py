import re

from faceworth.cli import main


def test_edited_reference_list_is_used_and_never_overwritten(dataset, capsys):
    path = dataset.directory / "references.csv"
    models = ["--detector=none", f"--comparator=tiny={dataset.network}"]
    arguments = ["references", str(dataset.photos), f"--out={path}", *models]
    (dataset.photos / "001/2.png").replace(dataset.photos / "004/4.png")
    assert main(arguments) == 0
    expected_command = f"faceworth label {dataset.photos} --out out --detector none --comparator tiny={dataset.network}"
    assert f"{expected_command} --reference-list {path}\n" in capsys.readouterr().out
    sheet = (dataset.directory / "references-contact-sheet.html").read_text()
    assert sheet.count("<b>reference") == 6
    assert sheet.count(">runner-up") == 12
    assert re.search(r"<h3>(\d+).*?wrong_subject", sheet)[1] == re.search(r"<h3>(\d+)", sheet)[1] == "004"

    text = path.read_text()
    selected = re.findall(r"\d{3}/\d\.png", text)
    replacement = "000/2.png" if selected[0] == "000/3.png" else "000/3.png"
    edited = [replacement, *selected[1:]]
    path.write_text(text.replace(selected[0], replacement))
    assert main(arguments) == 1
    labels = dataset.label(references=[], reference_list=path)
    assert [sample_id for sample_id, row in labels.items() if row["reference_origin"] == "given"] == edited
