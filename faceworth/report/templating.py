"""Filling the HTML templates."""

import base64
from importlib import resources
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
    environment.filters["thousands"] = "{:,}".format
    environment.filters["data_uri"] = format_data_uri
    return environment.get_template(template_name).render(variables)


def read_template_file(name: str) -> str:
    """Return a file of `templates/` as it is, such as a script to inline."""
    return resources.files("faceworth.report").joinpath("templates", name).read_text("utf-8")


def format_data_uri(data: bytes, media_type: str) -> str:
    """Return a URI that contains `data`."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
