"""The demo's data: portraits that installed packages ship, degraded at several severities."""

import csv
import io
from itertools import product

from PIL import Image

from faceworth import filesystem
from faceworth.imaging.degradations import DEGRADATIONS, SEVERITIES, degrade_portrait
from faceworth.imaging.sample_faces import load_sample_faces


def write_demo_data(directory: str) -> str:
    """Write the images and their manifest, and return the manifest's path."""
    rows = [["uri", "subject", "role", "degradation", "severity"]]

    def write_image(image: Image.Image, subject: str, role: str, degradation: str, severity: int) -> None:
        rows.append(
            [f"{subject}/{degradation.replace(' ', '-')}-{severity}.png", subject, role, degradation, str(severity)]
        )
        with filesystem.open_atomic(f"{directory}/{rows[-1][0]}") as file:
            image.save(file, "PNG", compress_level=1)

    for subject_number, sample in enumerate(load_sample_faces(), 1):
        write_image(sample.portrait, f"person-{subject_number}", "reference", "none", 0)
        for name, severity in product(DEGRADATIONS, SEVERITIES):
            write_image(
                degrade_portrait(sample.portrait, name, severity), f"person-{subject_number}", "probe", name, severity
            )
    csv.writer(text := io.StringIO()).writerows(rows)
    filesystem.write_bytes(f"{directory}/demo.csv", text.getvalue().encode())
    return f"{directory}/demo.csv"
