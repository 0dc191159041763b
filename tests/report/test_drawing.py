import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from faceworth.report.drawing import render_grid, render_panel
from faceworth.report.panels import Axis, Line, Panel, Plot, create_series

TITLES = ["$x^$", r"50% \frac{a}{b} & <b>", "_hidden", "$a$", "品質"]


def create_panel(titles, title="arcface", x_label="Images discarded"):
    x = np.linspace(0, 0.5, 20)
    lines = [Line(series, x, x * index / 20_000) for index, series in enumerate(create_series(titles))]
    return Panel("name", title, Axis(x_label, 0, 0.5, "percent"), Axis("FNMR", 0, unit="percent"), lines)


def test_users_text_is_drawn_as_typed():
    panel = create_panel([*TITLES, "bell\a"], title=TITLES[0], x_label=TITLES[1])
    for svg in (render_panel(panel, "svg"), render_grid(Plot("plot", [panel, panel]), "svg")):
        assert {*TITLES, "bell "} <= set(ElementTree.fromstring(svg).itertext())


def test_pdf_has_a_columns_width_and_embedded_truetype_fonts():
    panel = create_panel(TITLES[:4])
    pdf = render_panel(panel, "pdf")
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == 3.25 * 72
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert pdf == render_panel(panel, "pdf")


@pytest.mark.parametrize("title_length", [4, 22, 150])
def test_no_text_is_cut_off_or_covers_the_axes(title_length):
    text = ("Model trained on WebFace42M, " * 6)[:title_length]
    panel = create_panel([f"{index}{text}" for index in range(7)], text, text)
    pixels = np.asarray(Image.open(io.BytesIO(render_panel(panel, "png"))).convert("L"))
    for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]):
        assert edge.min() == 255
    is_blank_row = pixels.min(axis=1) == 255
    heights = np.diff(np.flatnonzero(is_blank_row))
    assert 1.5 * 300 < heights.max() < 1.85 * 300  # The axes, with blank rows around them


def test_series_differ_without_colour():
    series = create_series([str(index) for index in range(44)])
    assert len({(entry.dashes, entry.marker) for entry in series}) == 44
