"""A run's self-contained HTML report."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.edc import OPERATING_POINTS
from faceworth.evaluation.external_scores import ExternalScores
from faceworth.evaluation.qualities import Evaluator
from faceworth.report import plots
from faceworth.report.slices import compute_slices
from faceworth.report.variance import decompose_label_variance
from faceworth.schemas.columns import BANDS, create_labels_schema, find_slice_columns
from faceworth.storage.labels import find_variants, has_value
from faceworth.storage.run_reader import RunReader

_MAX_SAMPLED_PROBES = 100_000
_MAX_LISTED_ROWS = 50
_THUMBNAILS_PER_BAND = 8


class Report:
    """Evaluates a run and samples its labels once, for any number of pages and figures."""

    def __init__(self, reader: RunReader, qualities: Mapping[str, ExternalScores] | None = None) -> None:
        self._run, seed = reader.run, reader.run.options["seed"]
        self._evaluation = Evaluator(reader, qualities or {}, seed=seed).evaluate_subjects()
        probes, random = [], np.random.default_rng(seed)
        self._flagged_rows: list[dict[str, Any]] = []
        self._failed_rows: list[dict[str, Any]] = []
        for labels in reader.iter_tables():
            is_sampled = random.random(len(labels)) * self._run.labelled_count < _MAX_SAMPLED_PROBES
            probes.append(labels.filter(np.asarray(labels["label"].is_valid()) & is_sampled))
            is_flagged = pc.list_value_length(labels["flags"]).cast(pa.bool_())
            is_flagged = np.asarray(is_flagged) & ~find_variants(labels)
            for rows, mask in ((self._flagged_rows, is_flagged), (self._failed_rows, labels["error"].is_valid())):
                rows += labels.filter(mask)[: _MAX_LISTED_ROWS - len(rows)].to_pylist()
        self._probes = pa.concat_tables(probes)

    def render_figures(self, image_format: str) -> dict[str, bytes]:
        return plots.render_figures(self._evaluation, self._probes, image_format)

    def render_html(self, with_thumbnails: bool, slices: Sequence[str]) -> str:
        run, probes = self._run, self._probes
        built_in_columns = {*create_labels_schema(run.comparators, run.on_top, bool(run.variant_count)).names, "_row"}
        extra_columns = [name for name in probes.column_names if name not in built_in_columns]
        slice_columns = [
            "dataset",
            *["degradation", "severity"] * bool(run.variant_count),
            *find_slice_columns(slices, extra_columns),
        ]
        shown_bands = BANDS if with_thumbnails and run.has_images else ()
        return render_template(
            "report.html",
            run=run,
            options={name: json.dumps(value, ensure_ascii=False) for name, value in run.options.items()},
            sampled_count=len(probes),
            band_colours=plots.BAND_COLOURS,
            figures=self.render_figures("svg"),
            evaluation=self._evaluation,
            variance_fractions=decompose_label_variance(probes.filter(~find_variants(probes))),
            operating_points=OPERATING_POINTS,
            slices={column: rows for column in slice_columns if (rows := compute_slices(probes, column))},
            flagged_rows=self._flagged_rows,
            failed_rows=self._failed_rows,
            examples={band: create_thumbnails(self._select_examples(band)) for band in shown_bands},
        )

    def _select_examples(self, band: str) -> pa.Table:
        probes = self._probes.filter(has_value(self._probes, "band", band)).sort_by("label")
        positions = np.linspace(0, len(probes) - 1, min(_THUMBNAILS_PER_BAND, len(probes)))
        return probes.take(np.unique(positions.astype(int)))


def render_template(template_name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("faceworth.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"thousands": "{:,}".format, "data_uri": _format_data_uri}
    return environment.get_template(template_name).render(variables)


def _format_data_uri(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def create_thumbnails(labels: pa.Table) -> list[tuple[dict[str, Any], bytes]]:
    """Return each row with its crop as JPEG."""
    from faceworth.training.crops import encode_crop, read_crops  # The default report needs no image library.

    return [(row, encode_crop(crop, "JPEG")) for row, crop in zip(labels.to_pylist(), read_crops(labels), strict=True)]
