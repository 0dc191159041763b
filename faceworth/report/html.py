"""A run's self-contained HTML report, and its figures as files."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from faceworth.evaluation.edc import OPERATING_POINTS
from faceworth.evaluation.results import Evaluation
from faceworth.evaluation.threshold_table import describe_thresholds, format_threshold_rows, select_gate_qualities
from faceworth.report import plots
from faceworth.report.drawing import PlotRenderer
from faceworth.report.face_figures import render_face_figures
from faceworth.report.faces import Face, ScoredFace, read_band_examples, read_scored_examples
from faceworth.report.label_scan import MAX_LISTED_ROWS, LabelScan
from faceworth.report.panels import Plot
from faceworth.report.review.suspects import REVIEWED_FLAGS
from faceworth.report.slices import Slice, compute_slices
from faceworth.report.templating import render_template
from faceworth.report.variance import decompose_label_variance
from faceworth.schemas.columns import find_slice_columns
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.labels import find_variants
from faceworth.storage.run_reader import RunReader

_MAX_PANEL_NAME_LENGTH = 80  # File systems allow 255 bytes.


@dataclass(frozen=True)
class FigureFile:
    """A figure to save. Its `name` is safe in every file system and in LaTeX."""

    name: str
    data: bytes
    shows_faces: bool = False


@dataclass(frozen=True)
class Report:
    """The page and the figures of one evaluation.

    Attributes:
        reader: The run.
        evaluation: Its evaluation.
        scan: The scan of its labels, or None for the output of `score`.
        curves: The qualities to draw and their titles; an empty title is the quality's name. Without any, all are.
        slices: The columns by whose values the labels are shown.
        thumbnails: Whether to show faces, if the run has images.
    """

    reader: RunReader
    evaluation: Evaluation
    scan: LabelScan | None
    curves: Mapping[str, str] = field(default_factory=dict)
    slices: Sequence[str] = ()
    thumbnails: bool = False

    def render_html(self) -> str:
        """Return report.html. Raises FaceworthError for an unknown curve or slice, or a changed image."""
        run = self.reader.run
        renderer = PlotRenderer("svg")
        gate_qualities = select_gate_qualities(self.evaluation)
        return render_template(
            "report.html",
            run=run,
            options={name: json.dumps(value, ensure_ascii=False) for name, value in run.options.items()},
            scan=self.scan,
            max_listed_rows=MAX_LISTED_ROWS,
            review_command=self._format_review_command(),
            slices=self._compute_slices(),
            sampled_count=0 if self._probes is None else len(self._probes),
            variance_fractions=self._decompose_variance(),
            band_colours=plots.BAND_COLOURS,
            band_examples=self._read_band_examples(),
            scored_examples=self._scored_examples,
            evaluation=self.evaluation,
            threshold_caption=describe_thresholds(self.evaluation),
            threshold_rows=format_threshold_rows(self.evaluation, gate_qualities),
            operating_points={point: plots.describe_operating_point(point) for point in OPERATING_POINTS},
            max_dataset_count=plots.MAX_DATASETS,
            figures={plot.name: renderer.render_grid(plot) for plot in self._plots},
        )

    def render_figures(self, image_format: str) -> Iterator[FigureFile]:
        """Yield each plot as a grid, each of its panels alone, and with `thumbnails` the scored faces."""
        renderer = PlotRenderer(image_format)
        used_names: set[str] = set()
        for plot in self._plots:
            yield FigureFile(plot.name, renderer.render_grid(plot))
            for panel in plot.panels:
                name = _reserve_file_name(f"{plot.name}-{panel.name}", used_names)
                yield FigureFile(name, renderer.render_panel(panel))
        if self._scored_examples:
            for name, data in render_face_figures(self._scored_examples, image_format).items():
                yield FigureFile(name, data, shows_faces=True)

    @property
    def _shows_faces(self) -> bool:
        return self.thumbnails and self.reader.run.has_images

    @cached_property
    def _probes(self) -> pa.Table | None:
        """The sampled probes, or None for the output of `score`."""
        return self.scan.collect_probes() if self.scan else None

    @cached_property
    def _titles(self) -> dict[str, str]:
        """The title of each quality to draw."""
        qualities = self.evaluation.qualities
        unknown_names = [name for name in self.curves if name not in qualities]
        if unknown_names:
            raise FaceworthError(f"--curve {unknown_names[0]} is not an evaluated quality: {', '.join(qualities)}")
        drawn_names = list(self.curves) or qualities
        titles = {name: self.curves.get(name) or name for name in drawn_names}
        if len(set(titles.values())) < len(titles):
            raise FaceworthError(f"--curve gives two qualities the same title: {', '.join(titles.values())}")
        return titles

    @cached_property
    def _plots(self) -> list[Plot]:
        return plots.list_plots(self.evaluation, self._probes, self._titles)

    @cached_property
    def _scored_examples(self) -> list[ScoredFace]:
        if not self._shows_faces:
            return []
        return read_scored_examples(self.reader, self.evaluation, self._titles)

    def _read_band_examples(self) -> dict[str, list[Face]]:
        if self._probes is None or not self._shows_faces:
            return {}
        return read_band_examples(self._probes)

    def _decompose_variance(self) -> dict[str, float]:
        if self._probes is None:
            return {}
        photos = self._probes.filter(~find_variants(self._probes))
        return decompose_label_variance(photos)

    def _format_review_command(self) -> str | None:
        """Return the command that shows the flagged photos, or None if it would have nothing to show."""
        run = self.reader.run
        if not (run.has_labels and run.has_images):
            return None
        if not any(run.counts["flags"].get(flag) for flag in REVIEWED_FLAGS):
            return None
        return shlex.join(["faceworth", "review", self.reader.output_directory, "--out", "review.html"])

    def _compute_slices(self) -> dict[str, list[Slice]]:
        if self._probes is None:
            return {}
        columns = ["dataset"]
        if self.reader.run.variant_count > 0:
            columns += ["degradation", "severity"]
        columns += find_slice_columns(self.slices, self._probes.drop_columns("_row").column_names)
        return {column: compute_slices(self._probes, column) for column in columns}


def _reserve_file_name(text: str, used_names: set[str]) -> str:
    """Return a name like `text` that is not in `used_names`, and add it. Some file systems ignore the letter case."""
    stem = re.sub(r"[^a-z0-9-]+", "_", text.lower())[:_MAX_PANEL_NAME_LENGTH]
    name = stem
    number = 1
    while name in used_names:
        number += 1
        name = f"{stem}-{number}"
    used_names.add(name)
    return name
