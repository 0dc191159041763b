import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from faceworth.report.drawing import PlotRenderer
from faceworth.report.panels import Axis, Bars, Line, Panel, Plot, Points, ShadedRange, create_series

TITLES = ["$x^$", r"50% \frac{a}{b} & <b>", "_hidden", "$a$", "品質"]


def create_panel(titles, title="arcface", x_label="Images discarded"):
    x = np.linspace(0, 0.5, 20)
    lines = [Line(series, x, x * index / 20_000) for index, series in enumerate(create_series(titles))]
    return Panel("name", title, Axis(x_label, 0, 0.5, "percent"), Axis("FNMR", 0, unit="percent"), lines)


def test_users_text_is_drawn_as_typed():
    panel = create_panel([*TITLES, "bell\a"], title=TITLES[0], x_label=TITLES[1])
    renderer = PlotRenderer("svg")
    for svg in (renderer.render_panel(panel), renderer.render_grid(Plot("plot", [panel, panel]))):
        assert {*TITLES, "bell "} <= set(ElementTree.fromstring(svg).itertext())


def test_pdf_has_a_columns_width_and_embedded_truetype_fonts():
    panel = create_panel(TITLES[:4])
    pdf = PlotRenderer("pdf").render_panel(panel)
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == 3.25 * 72
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert pdf == PlotRenderer("pdf").render_panel(panel)


@pytest.mark.parametrize("title_length", [4, 22, 150])
def test_no_text_is_cut_off_or_covers_the_axes(title_length):
    text = ("Model trained on WebFace42M, " * 6)[:title_length]
    panel = create_panel([f"{index}{text}" for index in range(7)], text, text)
    pixels = np.asarray(Image.open(io.BytesIO(PlotRenderer("png").render_panel(panel))).convert("L"))
    for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]):
        assert edge.min() == 255
    is_blank_row = pixels.min(axis=1) == 255
    heights = np.diff(np.flatnonzero(is_blank_row))
    assert 1.5 * 300 < heights.max() < 1.85 * 300  # The axes, with blank rows around them


def test_series_differ_without_colour():
    series = create_series([str(index) for index in range(44)])
    assert len({(entry.dashes, entry.marker) for entry in series}) == 44


def test_figure_does_not_depend_on_those_rendered_before_it():
    values = np.arange(4.0)
    panels = [
        create_panel(["a", "b"]),
        Panel("points", "", Axis("x"), Axis("y"), [Points(1e6 + values, -values)]),
        Panel("bars", "title", Axis("x", ticks=[1, 2]), Axis("y", 0), [Bars(values[1:], values, "red")]),
        Panel("range", "", Axis("x", 0, 1), Axis("y"), [ShadedRange(0.2), Points(values / 4, 1e-7 * values)]),
    ]
    renderer = PlotRenderer("png")
    renderer.render_grid(Plot("plot", panels[1:3]))
    for panel in panels:
        assert renderer.render_panel(panel) == PlotRenderer("png").render_panel(panel), panel.name
