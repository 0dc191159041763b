"""What each command calls and prints. Each handler imports only what it needs, to start quickly."""

from collections.abc import Sequence
from typing import Any

from faceworth.cli import evaluation_formatting, formatting
from faceworth.cli.arguments import format_label_command
from faceworth.schemas.options import parse_name_value_pairs

_MAPPING_OPTIONS = {"qualities": "--quality", "models": "--model", "preprocess": "--preprocess", "curves": "--curve"}


def handle_demo(output_directory: str, **options: Any) -> None:
    from faceworth.commands.demo import compute_mean_labels, run_demo

    print(formatting.format_summary(run_demo(output_directory, **options)))
    mean_labels = compute_mean_labels(output_directory)
    rows = [[name, *(f"{label:.0f}" for label in labels)] for name, labels in mean_labels.items()]
    print("\nMean label by degradation (an image without a detectable face counts as 0):")
    print(formatting.format_table([["severity", *"12345"], *rows]))


def handle_label(
    inputs: list[str], output_directory: str, beam_options: Sequence[str] = (), dry_run: bool = False, **keywords: Any
) -> None:
    from faceworth.commands.job import parse_options
    from faceworth.commands.label import plan_job, run_job
    from faceworth.commands.score import store_training_digests

    options = parse_options(inputs, output_directory, keywords)
    if dry_run:
        print(formatting.format_dry_run(plan_job(options, beam_options)))
        return
    run = run_job(options, beam_options, show_progress=True)
    if run is None:
        print("Beam's --dry_run built the job and submitted nothing.")
    elif run.has_labels:
        print(formatting.format_summary(run))
    else:
        store_training_digests(options)
        print(formatting.format_score_summary(run))


def handle_score(**keywords: Any) -> None:
    handle_label(**keywords, command="score", report=False)


def handle_train(path: str, **options: Any) -> None:
    from faceworth.commands.train import train

    print(evaluation_formatting.format_training(train(out=path, **options)))
    print(f"Use it with `faceworth score PHOTOS --out DIR --model NAME={path}`.")


def handle_references(path: str, **options: Any) -> None:
    from faceworth.commands.references import write_reference_list

    reference_count, page_paths = write_reference_list(path=path, **options)
    command = format_label_command(options | {"output_directory": options.get("keep", "out"), "reference_list": path})
    print(f"Wrote {reference_count:,} references to {path}. Edit it, then run:\n  {command}")
    print(*(f"Contact sheet: {page_path}" for page_path in page_paths), sep="\n")


def handle_report(**options: Any) -> None:
    from faceworth.commands.report import write_report

    print("Wrote", write_report(**_parse_mappings(options)))


def handle_evaluate(output_directory: str, json: str | None = None, table: str | None = None, **options: Any) -> None:
    from faceworth.commands.evaluate import evaluate

    evaluation = evaluate(output_directory, json_path=json, table=table, **_parse_mappings(options))
    print(evaluation_formatting.format_pauc_tables(evaluation))


def handle_export(output_directory: str, path: str, **options: Any) -> None:
    from faceworth.commands.export import export

    print(f"Wrote {export(output_directory, path=path, **options):,} rows to {path}")


def handle_train_on_top(output_directory: str, comparator: str, path: str, **options: Any) -> None:
    from faceworth.commands.train_on_top import train_on_top

    result = train_on_top(output_directory, comparator, path, **options)
    print(f"Trained on {result.images:,} images of {result.subjects:,} subjects; accuracy {result.accuracy:.1%}.")
    print(f"Use it with `faceworth label ... --on-top {comparator}={path}`.")


def _parse_mappings(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with each list of NAME=VALUE arguments as a mapping."""
    return {
        keyword: parse_name_value_pairs(value, _MAPPING_OPTIONS[keyword]) if keyword in _MAPPING_OPTIONS else value
        for keyword, value in options.items()
        if value != []
    }
