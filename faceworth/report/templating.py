"""Filling the HTML templates."""

import base64
from typing import Any

import jinja2


def render_template(template_name: str, **variables: Any) -> str:
    """Return a file of `templates/`, with every variable escaped."""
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
