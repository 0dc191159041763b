"""The demo's data: portraits that installed packages ship, degraded at several severities."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from PIL import Image

from faceworth import filesystem
from faceworth.imaging.degradations import DEGRADATIONS, SEVERITIES, degrade_portrait
from faceworth.imaging.sample_faces import load_sample_faces

MANIFEST_FILE = "demo.csv"


@dataclass(frozen=True)
class _DemoImage:
    """An image and its cells in the manifest."""

    image: Image.Image
    subject: str
    role: str
    degradation: str
    severity: int

    @property
    def uri(self) -> str:
        """The image's path, relative to the manifest."""
        return f"{self.subject}/{self.degradation.replace(' ', '-')}-{self.severity}.png"


def write_demo_data(directory: str) -> str:
    """Write the images and their manifest, and return the manifest's path."""
    manifest = io.StringIO()
    writer = csv.writer(manifest)
    writer.writerow(["uri", "subject", "role", "degradation", "severity"])
    for entry in _generate_images():
        with filesystem.open_atomic(f"{directory}/{entry.uri}") as file:
            entry.image.save(file, "PNG", compress_level=1)
        writer.writerow([entry.uri, entry.subject, entry.role, entry.degradation, entry.severity])
    manifest_path = f"{directory}/{MANIFEST_FILE}"
    filesystem.write_bytes(manifest_path, manifest.getvalue().encode())
    return manifest_path


def _generate_images() -> Iterator[_DemoImage]:
    """Yield each portrait as a reference, and after it its degraded copies as probes."""
    for subject_number, sample in enumerate(load_sample_faces(), start=1):
        subject = f"person-{subject_number}"
        yield _DemoImage(sample.portrait, subject, "reference", degradation="none", severity=0)
        for degradation, severity in product(DEGRADATIONS, SEVERITIES):
            image = degrade_portrait(sample.portrait, degradation, severity)
            yield _DemoImage(image, subject, "probe", degradation, severity)
