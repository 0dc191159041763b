"""The commands and their options. An omitted option takes the default of the Python function."""

import shlex
from argparse import SUPPRESS, ArgumentParser, _ArgumentGroup
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from faceworth import __version__
from faceworth.schemas import options

_SPLITS = ("train", "validation", "test")
_DEVICE_OPTION: dict[str, Any] = {
    "choices": get_args(options.Device),
    "help": "run the models on this device (default: a GPU if present)",
}
_SLICE_OPTION: dict[str, Any] = {
    "dest": "slices",
    "action": "append",
    "metavar": "COLUMN",
    "help": "show the labels by the values of this column of the labels or the manifest; repeatable",
}


def parse_arguments(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name and its handler's keywords. Arguments after `--` become `beam_options`."""
    separator_index = argv.index("--") if "--" in argv else len(argv)
    parser = create_parser()
    keywords = vars(parser.parse_args(argv[:separator_index]))
    beam_options = argv[separator_index + 1 :]
    if beam_options:
        if "inputs" not in keywords:
            parser.error(f"{keywords['command']} takes no Beam options")
        keywords["beam_options"] = beam_options
    return keywords.pop("command"), keywords


def format_label_command(keywords: Mapping[str, Any]) -> str:
    """Return the `faceworth label` command line for those of `keywords` that it has options for."""
    parser = ArgumentParser()
    _add_label_arguments(parser)
    arguments = ["faceworth", "label", *keywords["inputs"]]
    for action in parser._actions:
        value = keywords.get(action.dest)
        if not action.option_strings or value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            arguments.append(action.option_strings[0])
            if action.nargs != 0:
                arguments.append(str(item))
    return shlex.join([*arguments, *(["--", *keywords["beam_options"]] if "beam_options" in keywords else [])])


def create_parser() -> ArgumentParser:
    """Return the parser of every command."""
    description = "Label face images by their utility for recognition, to train face image quality (FIQA) models."
    parser = ArgumentParser("faceworth", description=description)
    parser.add_argument("--version", action="version", version=f"faceworth {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("demo", "label degraded copies of packaged portraits, without any input", _add_demo_arguments),
        ("label", "label images or embeddings; Beam's own options follow --", _add_label_arguments),
        ("train", "train a quality model on the labels of runs, and write it as ONNX", _add_train_arguments),
        ("score", "compute the qualities of any photos, without subjects or references", _add_score_arguments),
        ("references", "select a reference for each subject, and write an editable list", _add_references_arguments),
        ("report", "rewrite a run's report, and optionally save its plots", _add_report_arguments),
        ("evaluate", "rank quality measures by their error-versus-discard curves (EDC)", _add_evaluate_arguments),
        ("export", "write crops and labels for a trainer, or the labels as CSV", _add_export_arguments),
        ("train-on-top", "train SER-FIQ's on-top model on a run's embeddings", _add_train_on_top_arguments),
    ):
        add_arguments(
            commands.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS, allow_abbrev=False)
        )
    return parser


def _add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="[NAME=]INPUT",
        help="read this directory, manifest, archive or set of shards, as the data set NAME",
    )


def _add_input_group(parser: ArgumentParser) -> _ArgumentGroup:
    _add_inputs(parser)
    group = parser.add_argument_group("subjects and references")
    group.add_argument(
        "--layout",
        choices=get_args(options.LayoutName),
        help="parse file names as this data set writes them (default: detect the layout)",
    )
    group.add_argument(
        "--subject",
        metavar="REGEX",
        help="take the subject from the first group of REGEX in sample_id (default: the image's directory)",
    )
    group.add_argument(
        "--subject-field",
        metavar="NAME",
        help="take the subject from this manifest column or WebDataset JSON field (default: subject, or a usual name)",
    )
    group.add_argument(
        "--references-per-subject",
        type=int,
        metavar="K",
        help="select up to K references, and at most a third of a subject's images (default: 3)",
    )
    group.add_argument(
        "--min-separation", type=float, metavar="D", help="fail if every comparator's d' is below D (default: 1)"
    )
    return group


def _add_model_group(parser: ArgumentParser) -> _ArgumentGroup:
    group = parser.add_argument_group("models")
    add = group.add_argument
    add(
        "--detector",
        metavar="FILE|mtcnn|none",
        help="detect faces with this model; none treats images as aligned crops (default: InsightFace's det_10g.onnx)",
    )
    add(
        "--aligned",
        choices=get_args(options.Aligned),
        help="trust (yes) or detect in (no) the images of 112 x 112 pixels (default: check a sample of them)",
    )
    add(
        "--comparator",
        dest="comparators",
        action="append",
        metavar="NAME[=FILE]",
        help="embed faces with this recognition model; repeatable (default: arcface and facenet)",
    )
    add(
        "--preprocess",
        action="append",
        metavar="NAME=SPEC",
        help="state a model's input convention, such as bgr,mean=0,std=255; repeatable (default: infer and check)",
    )
    add("--device", **_DEVICE_OPTION)
    add(
        "--precision",
        choices=get_args(options.Precision),
        help="run the models in this precision; int8 requires a CPU (default: the fastest that preserves the labels)",
    )
    add(
        "--serfiq",
        choices=get_args(options.SerFiq),
        help="compute SER-FIQ from 100 dropout passes, or from their closed-form expectation (default: sampled)",
    )
    add(
        "--dropout",
        action="append",
        metavar="NAME=RATE",
        help="set a comparator's SER-FIQ dropout rate; repeatable (default: 0.4 for .onnx, 0.6 for .pt)",
    )
    add("--seed", type=int, metavar="N", help="seed SER-FIQ's dropout masks and the report's samples (default: 0)")
    return group


def _add_job_group(parser: ArgumentParser) -> _ArgumentGroup:
    group = parser.add_argument_group("execution")
    add = group.add_argument
    add("--runner", choices=get_args(options.RunnerName), help="run on this Beam runner (default: direct)")
    add("--gpu", metavar="TYPE[;OPTION]", help="embed on Dataflow's GPUs of this type, such as nvidia-l4")
    return group


def _add_run_argument(parser: ArgumentParser) -> None:
    parser.add_argument("output_directory", metavar="DIR", help="read the finished run in this output directory")


def _add_demo_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", dest="output_directory", default="demo", metavar="DIR", help="write the run to DIR (default: demo)")
    add("--offline", action="store_true", help="download nothing, and use weight-free comparators")
    _add_model_group(parser)


def _add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        dest="output_directory",
        required=True,
        metavar="DIR",
        help="write the run to DIR; an earlier run there is resumed or updated",
    )
    add = parser.add_argument
    add("--allow-removal", action="store_true", help="continue if over a tenth of the earlier run's images are missing")
    add("--dry-run", action="store_true", help="validate the inputs and print counts and estimates, but write nothing")


def _add_label_arguments(parser: ArgumentParser) -> None:
    _add_output_arguments(parser)
    add = _add_input_group(parser).add_argument
    add(
        "--references",
        action="append",
        metavar="GLOB",
        help="treat images whose sample_id matches GLOB as references; repeatable (default: select them)",
    )
    add("--reference-list", metavar="FILE", help="read the references from FILE, as `faceworth references` writes it")
    add("--allow-copies", action="store_true", help="label resized or edited copies of a reference as probes")
    add = _add_model_group(parser).add_argument
    add("--on-top", action="append", metavar="NAME=FILE", help="also compute SER-FIQ with a model from train-on-top")
    add = parser.add_argument_group("labels").add_argument
    add("--fusion", metavar="min|max|mean|NAME", help="fuse the comparators so, or use only NAME (default: mean)")
    add(
        "--scale", choices=get_args(options.Scale), help="map utilities to [0, 100] with this scale (default: anchored)"
    )
    add("--augment", type=int, metavar="K", help="also label K degraded variants of each probe (default: 0)")
    add("--calibration", metavar="DIR", help="reuse the scale and the references of the run in DIR")
    add = parser.add_argument_group("output").add_argument
    add("--write-scores", action="store_true", help="also write every mated (genuine) and non-mated (impostor) score")
    add("--thumbnails", action="store_true", help="show example faces in the report")
    add("--slice", **_SLICE_OPTION)
    add("--no-report", dest="report", action="store_false", help="do not write report.html")
    _add_job_group(parser)


def _add_score_arguments(parser: ArgumentParser) -> None:
    _add_inputs(parser)
    _add_output_arguments(parser)
    _add_model_group(parser).add_argument(
        "--model",
        dest="models",
        action="append",
        metavar="NAME=FILE",
        help="write this quality model's scores, and then run no default comparator; repeatable",
    )
    _add_job_group(parser)


def _add_train_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="DIR", help="train on the labels in these output directories")
    add("--out", dest="path", required=True, metavar="FILE.onnx", help="write the model to this file")
    add("--target", metavar="COLUMN", help="predict this column (default: pooled_label, or label in a run without it)")
    add("--device", **_DEVICE_OPTION)
    add("--backbone", metavar="FILE", help="build on this recognition model (default: the first ONNX comparator)")
    add("--seed", type=int, metavar="N", help="seed the evaluated sample of a large run (default: 0)")


def _add_references_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        dest="path",
        required=True,
        metavar="FILE",
        help="write the list to FILE, and a contact sheet beside it",
    )
    add("--keep", metavar="DIR", help="keep the embeddings in DIR, so that `label --out DIR` reuses them")
    _add_input_group(parser)
    _add_model_group(parser)
    _add_job_group(parser)


def _add_evaluation_group(parser: ArgumentParser) -> None:
    """Add the options that `evaluate` and `report` share."""
    add = parser.add_argument_group("qualities and pairs").add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--quality",
        dest="qualities",
        metavar="NAME=FILE",
        help="also evaluate the scores in FILE or in an output of `score`, where higher is better; repeatable",
        **repeatable,
    )
    add(
        "--model", dest="models", metavar="NAME=FILE", help="also evaluate this quality model; repeatable", **repeatable
    )
    add(
        "--preprocess",
        metavar="NAME=SPEC",
        help="state a --model's input convention, such as mean=127.5,std=127.5; repeatable (default: RGB in [0, 1])",
        **repeatable,
    )
    add("--device", **_DEVICE_OPTION)
    add("--pairs", metavar="FILE", help="evaluate on this list of pairs, such as LFW's, CALFW's or a table")
    add("--split", choices=_SPLITS, help="evaluate only on the subjects of this split")
    add("--keep-flagged", action="store_true", help="include the images that the run has flagged")
    add("--keep-trained", action="store_true", help="include the subjects that a quality model was trained on")


def _add_report_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_evaluation_group(parser)
    add = parser.add_argument
    add(
        "--curve",
        dest="curves",
        action="append",
        default=[],
        metavar="QUALITY[=TITLE]",
        help="draw only this quality, under this title; repeatable",
    )
    add("--thumbnails", action="store_true", help="show example faces in the report")
    add("--slice", **_SLICE_OPTION)
    add("--plots", metavar="DIR", help="also save each figure, and each panel alone, in this directory")
    add("--plot-format", choices=("svg", "pdf", "png"), help="save the figures in this format (default: svg)")


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_evaluation_group(parser)
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="seed the sample on which a large run is evaluated (default: 0)")
    add("--json", metavar="FILE", help="also write every pAUC and curve to FILE")
    add("--table", metavar="FILE.csv|FILE.tex", help="also write every pAUC as CSV or as LaTeX tables")


def _add_export_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    add = parser.add_argument
    add("--format", required=True, choices=get_args(options.ExportFormat), help="export in this format")
    add("--out", dest="path", required=True, metavar="PATH", help="write to this CSV file, or to this new directory")
    add("--split", choices=_SPLITS, help="export only the subjects of this split")
    add(
        "--keep-wrong-subject",
        action="store_true",
        help="include the crops that are flagged wrong_subject or wrong_reference",
    )
    add("--no-face-as-zero", action="store_true", help="include the images without a detected face, with the label 0")


def _add_train_on_top_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    add = parser.add_argument
    add("--comparator", required=True, metavar="NAME", help="train on the embeddings of this comparator")
    add("--out", dest="path", required=True, metavar="FILE", help="write the model to FILE")
    add("--epochs", type=int, metavar="N", help="train for N epochs (default: 100, and as few as 20 for a large set)")
    add("--seed", type=int, metavar="N", help="seed the sample and the training (default: 0)")
