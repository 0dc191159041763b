"""The arguments that several commands share."""

from argparse import ArgumentParser, _ArgumentGroup
from typing import Any, get_args

from faceworth.schemas import options
from faceworth.schemas.options import SPLITS, parse_name_value_pairs

DEVICE_OPTION: dict[str, Any] = {
    "choices": get_args(options.Device),
    "help": "run the models on this device (default: a GPU if present)",
}
SLICE_OPTION: dict[str, Any] = {
    "dest": "slices",
    "action": "append",
    "metavar": "COLUMN",
    "help": "show the labels by the values of this column of the labels or the manifest; repeatable",
}
_MAPPING_OPTIONS = {"qualities": "--quality", "models": "--model", "preprocess": "--preprocess", "curves": "--curve"}


def add_inputs(parser: ArgumentParser) -> None:
    """Add the positional inputs."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="[NAME=]INPUT",
        help="read this directory, manifest, archive or set of shards, as the data set NAME",
    )


def add_input_group(parser: ArgumentParser) -> _ArgumentGroup:
    """Add the inputs and the options that determine their subjects, and return the group of those options."""
    add_inputs(parser)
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


def add_model_group(parser: ArgumentParser) -> _ArgumentGroup:
    """Add the options that select and run the models, and return their group."""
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
        help="treat images of 112 x 112 pixels as aligned crops (yes) or as photos (no) (default: check a sample)",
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
    add("--device", **DEVICE_OPTION)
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


def add_runner_group(parser: ArgumentParser) -> _ArgumentGroup:
    """Add the options that select the Beam runner, and return their group."""
    group = parser.add_argument_group("execution")
    add = group.add_argument
    add("--runner", choices=get_args(options.RunnerName), help="run on this Beam runner (default: direct)")
    add("--gpu", metavar="TYPE[;OPTION]", help="run the models on Dataflow's GPUs of this type, such as nvidia-l4")
    return group


def add_run_argument(parser: ArgumentParser) -> None:
    """Add the positional output directory of a finished run."""
    parser.add_argument("output_directory", metavar="DIR", help="read the finished run in this output directory")


def add_output_arguments(parser: ArgumentParser) -> None:
    """Add the options of a resumable output directory."""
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


def add_evaluation_group(parser: ArgumentParser) -> None:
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
    add("--device", **DEVICE_OPTION)
    add("--pairs", metavar="FILE", help="evaluate on this list of pairs, such as LFW's, CALFW's or a table")
    add("--split", choices=SPLITS, help="evaluate only on the subjects of this split")
    add("--keep-flagged", action="store_true", help="include the images that the run has flagged")
    add("--keep-trained", action="store_true", help="include the subjects that a quality model was trained on")


def parse_mappings(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each list of NAME=VALUE arguments as a mapping."""
    keywords = {keyword: value for keyword, value in options.items() if value != []}
    for keyword, option in _MAPPING_OPTIONS.items():
        if keyword in keywords:
            keywords[keyword] = parse_name_value_pairs(keywords[keyword], option)
    return keywords
