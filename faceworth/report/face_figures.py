"""The SER-FIQ paper's figure 5: a row of faces above a table of their scores."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from faceworth.report import drawing
from faceworth.report.faces import ScoredFace, select_evenly_spaced_indices

_PAGE_WIDTH = 6.875  # Inches: both columns of CVPR's template
_COLUMN_FACE_COUNT = 4  # Each is then wide enough for a score below it.
_MAX_TITLE_WIDTH = 1.45  # Enough for `embedding_norm_arcface`
_GAP = 0.04  # Between two faces, and around the texts


def render_face_figures(faces: Sequence[ScoredFace], image_format: str) -> dict[str, bytes]:
    """Return by name a figure of a page's width, and one of a column's width with fewer faces."""
    column_faces = [faces[index] for index in select_evenly_spaced_indices(len(faces), _COLUMN_FACE_COUNT)]
    with drawing.use_style(image_format):
        page_figure = _create_figure(faces, _PAGE_WIDTH)
        column_figure = _create_figure(column_faces, drawing.COLUMN_WIDTH)
        return {
            "faces": drawing.encode_figure(page_figure, image_format),
            "faces-column": drawing.encode_figure(column_figure, image_format),
        }


def _create_figure(faces: Sequence[ScoredFace], width: float) -> Figure:
    """Return the figure. Lengths are in inches, and matplotlib takes them as fractions of its width and height."""
    wrapped_titles = {title: drawing.wrap_text(title, _MAX_TITLE_WIDTH) for title in faces[0].scores}
    title_width = max(drawing.measure_width(text) for text in wrapped_titles.values()) + 2 * _GAP
    face_side = (width - title_width) / len(faces) - _GAP
    table_height = sum(drawing.measure_height([text]) for text in wrapped_titles.values()) + _GAP
    height = face_side + table_height + _GAP
    figure = Figure((width, height))

    lefts = [title_width + index * (face_side + _GAP) for index in range(len(faces))]
    for left, face in zip(lefts, faces, strict=True):
        axes = figure.add_axes((left / width, table_height / height, face_side / width, face_side / height))
        axes.imshow(face.crop, interpolation="none")
        axes.set_axis_off()

    top = table_height - _GAP
    for title, text in wrapped_titles.items():
        figure.text(_GAP / width, top / height, text, verticalalignment="top")
        for left, face in zip(lefts, faces, strict=True):
            centre = (left + face_side / 2) / width
            figure.text(centre, top / height, face.scores[title], horizontalalignment="center", verticalalignment="top")
        top -= drawing.measure_height([text])
    return figure
