import csv

import numpy as np
import pytest

from faceworth import FaceworthError
from faceworth.evaluation.pauc_table import write_pauc_table
from faceworth.evaluation.results import Evaluation, PartialAuc

BEST = "=1+1"
OTHER = "[a_b] 50% & \\input{x}\n#$~^"


@pytest.fixture
def evaluation():
    entries = [
        PartialAuc(OTHER, "arc_face", "probe-probe", "eer", 0.1, 0.7, 0.6, 0.8, BEST, 0.2, -0.05, 0.3),
        PartialAuc(BEST, "arc_face", "probe-probe", "eer", 0.1, 0.5, 0.4, 0.6, BEST, 0, 0, 0),
        PartialAuc(BEST, "arc_face", "probe-probe", "fmr=0.001", note="too few pairs"),
    ]
    scores = {("probe-probe", "arc_face"): (np.zeros(0), np.zeros(0))}
    return Evaluation([OTHER, BEST], ["arc_face"], [f"{OTHER}: a note"], entries, scores=scores)


def test_csv_keeps_numbers_and_escapes_formulas(evaluation, tmp_path):
    write_pauc_table(evaluation, str(tmp_path / "pauc.csv"))
    with open(tmp_path / "pauc.csv", encoding="utf-8-sig", newline="") as file:
        other, best, undefined = csv.DictReader(file)
    assert (other["quality"], other["pauc_difference_low"]) == (OTHER, "-0.05")
    assert best["quality"] == other["best_quality"] == "'=1+1"
    assert (undefined["pauc"], undefined["note"]) == ("", "too few pairs")


def test_latex_escapes_names_and_lists_the_best_first(evaluation, tmp_path):
    write_pauc_table(evaluation, str(tmp_path / "pauc.tex"))
    lines = (tmp_path / "pauc.tex").read_text().splitlines()
    escaped = r"{[}a\_b{]} 50\% \& \textbackslash{}input\{x\} \#\$\textasciitilde{}\textasciicircum{}"
    assert [line for line in lines if line.endswith(r"\\")] == [
        r" & \multicolumn{2}{c}{arc\_face} \\",
        r"Quality & pAUC & Difference \\",
        r"=1+1 & \textbf{0.500 [0.40, 0.60]} & best \\",
        escaped + r" & 0.700 [0.60, 0.80] & $+0.200$ $[-0.050, +0.300]$ \\",
    ]
    assert f"% {escaped}: a note" in lines


@pytest.mark.parametrize("file_name", ["pauc.csv", "pauc.tex"])
def test_table_replaces_only_an_earlier_table(evaluation, tmp_path, file_name):
    path = tmp_path / file_name
    write_pauc_table(evaluation, str(path))
    write_pauc_table(evaluation, str(path))
    path.write_text("my paper")
    with pytest.raises(FaceworthError, match="--table.*would be lost"):
        write_pauc_table(evaluation, str(path))
    assert path.read_text() == "my paper"
