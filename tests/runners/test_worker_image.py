"""What can be checked of the worker image without building it."""

import importlib.util
import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT


def test_image_pins_every_dependency_and_the_launchers_beam():
    pins = dict(line.split("==") for line in (ROOT / "docker/requirements.txt").read_text().splitlines())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in map(Requirement, project["dependencies"] + extras["gcp"] + extras["aws"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    python = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{python}-" in dockerfile
    assert f"--from=apache/beam_python{python}_sdk:{pins['apache-beam']} " in dockerfile
    for sources in re.findall(r"^COPY (?!--)(.+) \S+$", dockerfile, re.MULTILINE):
        assert all((ROOT / source).exists() for source in sources.split())


def test_module_that_the_build_imports_exists():
    (module_name,) = re.findall(r'-c "import ([\w.]+)"', (ROOT / "docker/Dockerfile").read_text())
    assert importlib.util.find_spec(module_name)
