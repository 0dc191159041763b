import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from faceworth.cli import main
from faceworth.cli.parser import create_parser
from tests.helpers import FACEWORTH, install_package, read_rows_by_id, run_cli


def test_summary_accounts_for_every_image_and_stderr_has_only_progress(dataset, tmp_path, monkeypatch):
    (tmp_path / "apitools.py").write_text("raise ImportError")  # As without the gcp extra
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (dataset.photos / "000/1.png").write_bytes(b"")
    (dataset.photos / "001/0.png").unlink()
    shutil.copy(dataset.photos / "002/0.png", dataset.photos / "002/copy.png")
    result = run_cli(*dataset.format_arguments())
    assert dict(re.findall(r"^  (\w+) +(\d+)$", result.stdout, re.MULTILINE)) == {
        "labelled": "19",
        "references": "5",
        "unreadable": "1",
        "no_reference": "4",
        "copy_of_reference": "1",
    }
    assert re.search(r"30 images of 6 subjects.*d':  +tiny \d.*Bands: +deficient", result.stdout, re.DOTALL)
    assert all("images/s" in line for line in result.stderr.splitlines() if line.strip())
    run = json.loads((dataset.output_directory / "run.json").read_text())
    assert (run["format_version"], run["counts"]["images"], len(run["comparators"]["tiny"]["sha256"])) == (3, 30, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--subject=x"], "--subject"),
        (["--subject=(x)"], "000/0.png"),
        (["--detector=missing.onnx"], "missing.onnx"),
        (["--comparator=other"], "other=FILE"),
        (["--comparator=mean=x.onnx"], "'mean'"),
        (["--dropout=tiny=1.5"], "--dropout"),
        (["--dropout=tiny=0.00001"], "0.01"),
        (["--preprocess=tiny=grb"], "'grb'"),
        (["--slice=age"], "--slice age"),
        (["--reference-list=missing.csv"], "missing.csv"),
        (["--", "--fusion=min"], "--fusion"),
        (["--runner=flink", "--", "--flink_master=127.0.0.1:1"], "127.0.0.1:1"),
        pytest.param(["--device=cuda"], "CUDA", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")),
    ],
)
@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_invalid_option_exits_1_before_inference(dataset, pop_embedded_counts, capsys, dry_run, arguments, message):
    assert main(dataset.format_arguments(*dry_run, *arguments)) == 1
    assert re.fullmatch(f"faceworth: error: .*{re.escape(message)}.*\n", capsys.readouterr().err)
    assert pop_embedded_counts() == {}


def test_valid_options_reach_inference(dataset, pop_embedded_counts):
    """The positive control of the test above."""
    assert main(dataset.format_arguments("--no-report")) == 0
    assert pop_embedded_counts() == {"tiny": 30}


def test_every_argument_has_a_help_line():
    (commands,) = create_parser()._subparsers._group_actions
    actions = [action for parser in commands.choices.values() for action in parser._actions]
    assert len(actions) > 60
    assert [action.dest for action in actions if len((action.help or "").split()) < 4] == []


def test_input_without_images_or_references_exits_1(dataset, capsys):
    assert main([argument.replace("*/0.png", "*.jpg") for argument in dataset.format_arguments()]) == 1
    assert re.search(r"\*\.jpg.*000/0.png", capsys.readouterr().err)
    for path in dataset.photos.glob("*/*"):
        path.rename(path.with_suffix(".txt"))
    assert main(dataset.format_arguments()) == 1
    assert "no images" in capsys.readouterr().err


def test_dry_run_prints_counts_validates_models_and_writes_nothing(dataset, capsys):
    assert main(dataset.format_arguments("--dry-run", "--write-scores")) == 0
    assert re.search(
        "'000' .000/0.png.*30 images of 6 subjects, with 6 references.*144 scores.*Size of scores",
        capsys.readouterr().out,
        re.S,
    )
    dataset.network.write_bytes(b"<html>")
    assert main(dataset.format_arguments("--dry-run")) == 1
    assert "ONNX" in capsys.readouterr().err
    assert not dataset.output_directory.exists()


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        (
            "from faceworth.cli import parser; parser.create_parser().format_help()",
            {"apache_beam", "torch", "pyarrow"},
        ),
        ("faceworth.read_labels(sys.argv[1])", {"apache_beam", "torch"}),
        ("faceworth.FaceDataset(sys.argv[1])[0]", {"apache_beam"}),
    ],
)
def test_light_uses_import_no_heavy_library(dataset, code, forbidden_modules):
    dataset.label()
    script = f"import sys, faceworth; {code}; print(*sys.modules)"
    assert not forbidden_modules & set(
        subprocess.check_output([sys.executable, "-c", script, dataset.output_directory], text=True).split()
    )


@pytest.mark.parametrize("through_git", [False, True])
def test_installed_package_runs_outside_the_checkout(dataset, monkeypatch, through_git):
    python, environment = install_package(dataset.directory, through_git)
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    subprocess.run(
        [*python, dataset.directory / "site/bin/faceworth", *dataset.format_arguments()],
        cwd=dataset.directory,
        check=True,
    )
    assert len(read_rows_by_id(dataset.output_directory)) == 30
    assert (dataset.directory / "site/faceworth/runners/flink_runner.xml").exists()
    assert (dataset.directory / "site/faceworth/imaging/t1.jpg").exists()


def test_closed_stdout_is_not_reported_as_an_error(dataset):
    dataset.label()
    command = [*FACEWORTH, "evaluate", dataset.output_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 1
