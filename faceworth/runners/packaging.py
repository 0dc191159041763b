"""Packaging the running faceworth, from a checkout or an installation, for workers whose image lacks it."""

import zipfile
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

import faceworth


def list_pinned_requirements() -> list[str]:
    """Return the dependencies and the gcp extra at the launcher's versions, without a local suffix such as +cpu."""
    requirements = map(Requirement, requires("faceworth") or [])
    names = [
        r.name
        for r in requirements
        if r.name != "apache-beam" and (not r.marker or r.marker.evaluate({"extra": "gcp"}))
    ]
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]


def build_wheel(directory: str) -> str:
    """Write a wheel into `directory`, and return its path."""
    package = Path(faceworth.__file__).parent
    stem = f"faceworth-{faceworth.__version__}"
    files = (path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    contents = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in files}
    metadata = f"Metadata-Version: 2.1\nName: faceworth\nVersion: {faceworth.__version__}\n"
    contents[f"{stem}.dist-info/METADATA"] = metadata.encode()
    contents[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{name},,\n" for name in [*contents, record]).encode()
    wheel_path = f"{directory}/{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return wheel_path
