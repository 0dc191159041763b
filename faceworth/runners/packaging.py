"""Packaging the running faceworth, from a checkout or an installation, for workers whose image lacks it."""

import zipfile
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import faceworth


def list_pinned_requirements() -> list[str]:
    """Return the dependencies and the gcp extra at the launcher's versions, without a local suffix such as +cpu."""
    pins = []
    for text in requires("faceworth") or []:
        requirement = Requirement(text)
        is_needed = requirement.marker is None or requirement.marker.evaluate({"extra": "gcp"})
        if is_needed and requirement.name != "apache-beam":  # The workers' image has Beam.
            public_version = Version(version(requirement.name)).public
            pins.append(f"{requirement.name}=={public_version}")
    return pins


def build_wheel(directory: str) -> str:
    """Write a wheel into `directory`, and return its path."""
    stem = f"faceworth-{faceworth.__version__}"
    metadata = f"Metadata-Version: 2.1\nName: faceworth\nVersion: {faceworth.__version__}\n"
    members = _read_package_files()
    members[f"{stem}.dist-info/METADATA"] = metadata.encode()
    members[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record_name = f"{stem}.dist-info/RECORD"
    record_lines = [f"{name},,\n" for name in [*members, record_name]]
    members[record_name] = "".join(record_lines).encode()

    wheel_path = f"{directory}/{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in members.items():
            wheel.writestr(name, data)
    return wheel_path


def _read_package_files() -> dict[str, bytes]:
    """Return the contents of each file of the package, by its name in a wheel."""
    package_directory = Path(faceworth.__file__).parent
    members = {}
    for path in sorted(package_directory.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            name = path.relative_to(package_directory.parent).as_posix()
            members[name] = path.read_bytes()
    return members
