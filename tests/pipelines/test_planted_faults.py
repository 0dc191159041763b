"""Faults planted in real photos. `pytest -s` prints the figures that docs/method.md quotes."""

import io
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

import faceworth
from benchmarks import identity_errors
from faceworth import FaceworthError
from faceworth.models.comparators import NeuralComparator
from tests import planted
from tests.helpers import encode_image, read_rows_by_id

OPTIONS = {"london": {"subject": r"/(\d{3})_", "references": "neutral_front/*"}, "lfw": {"references": "*_0001.jpg"}}


def group_by_subject(labels, min_count):
    """Return the last subjects first. The thresholds were chosen on the first ones."""
    groups = {}
    for row in sorted(labels.values(), key=lambda row: (row["subject"], row["role"] == "reference"), reverse=True):
        groups.setdefault(row["subject"], []).append(row)
    return [rows for rows in groups.values() if len(rows) >= min_count and rows[0]["role"] == "reference"]


def add_image(photos, row, suffix, image):
    sample_id = row["sample_id"].replace("neutral_front/", "smiling_front/").replace(".jpg", f"_{suffix}.jpg")
    image.save(photos / sample_id, quality=90)
    return sample_id


def test_group_photos_and_copies_are_handled_and_clean_rows_unchanged(
    data_directory, real_models, named_run, tmp_path, monkeypatch
):
    (name, clean_directory) = named_run
    directory = tmp_path / "out"
    clean = read_rows_by_id(clean_directory)
    photos = shutil.copytree(data_directory / "data" / name, tmp_path / name)
    groups = group_by_subject(clean, 2)
    sources = {}
    copy_ids = []
    for index, (reference, *probes) in enumerate(groups[:30]):
        source = probes[index % len(probes)]
        photo = planted.create_group_photo(source["uri"], groups[-1 - index][0]["uri"])
        sources[add_image(photos, source, "group", photo)] = source
        for edit_name in np.roll(list(planted.COPY_EDITS), index)[::5]:
            copy_ids.append(
                add_image(photos, reference, edit_name, planted.COPY_EDITS[edit_name](Image.open(reference["uri"])))
            )
    repeat_ids = [
        add_image(photos, rows[-1], "repeat", planted.COPY_EDITS["half"](Image.open(rows[-1]["uri"])))
        for rows in groups[30:40]
    ]
    shutil.copytree(clean_directory, directory)
    faceworth.label(photos, directory, report=False, **OPTIONS[name], **real_models)
    labels = read_rows_by_id(directory)

    found_count = sum(abs(labels[sample_id]["label"] - row["label"]) <= 10 for sample_id, row in sources.items())
    copy_count = sum(labels[sample_id]["status"] == "copy_of_reference" for sample_id in copy_ids)
    altered = [row for row in clean.values() if row["status"] != "ok" or "wrong_reference" in row["flags"]]
    changed = [key for key, row in clean.items() if any(labels[key][c] != row[c] for c in ("box", "status", "flags"))]
    print(
        name,
        "group photos",
        found_count,
        "copies",
        copy_count,
        "altered when clean",
        len(altered),
        "changed",
        len(changed),
    )
    assert found_count >= 0.9 * len(sources)
    assert sum("duplicate_image" in labels[sample_id]["flags"] for sample_id in repeat_ids) >= 8
    assert copy_count >= 0.9 * len(copy_ids)
    assert len(altered) + len(changed) <= 0.01 * len(clean)

    monkeypatch.setattr(NeuralComparator, "embed_crops", None)  # The other faces are stored too.
    faceworth.label(photos, directory, report=False, fusion="min", **OPTIONS[name], **real_models)
    assert [row["box"] for row in read_rows_by_id(directory).values()] == [row["box"] for row in labels.values()]


def test_identity_errors_stay_out_of_training_and_poor_photos_stay_in(real_models, named_run, tmp_path):
    name, clean_directory = named_run
    photos = identity_errors.plant_errors(identity_errors.read_photos(clean_directory), seed=0)
    photos = identity_errors.degrade_photos(photos, tmp_path, seed=0)
    directory = shutil.copytree(clean_directory, tmp_path / "out")
    rates = identity_errors.label_photos(photos, name, directory, **real_models)
    print(name, rates)
    assert rates.caught >= 0.95
    assert rates.lost <= 0.01
    trained_uris = set(faceworth.FaceDataset(directory).rows["uri"].to_pylist())
    assert np.mean([photo.uri in trained_uris for photo in photos if photo.is_error]) <= 0.05
    rows = [row for row in read_rows_by_id(directory).values() if "degraded" in row["uri"] and row["label"] is not None]
    assert np.mean([row["uri"] in trained_uris for row in rows if row["label"] <= 25]) >= 0.8


def test_occluded_images_are_not_selected_even_as_a_majority(real_models, named_run, tmp_path):
    name = named_run[0]
    groups = group_by_subject(read_rows_by_id(named_run[1]), 2)[:21]
    for index, rows in enumerate(groups):
        directory = tmp_path / "photos" / rows[0]["subject"]
        directory.mkdir(parents=True)
        kind = list(planted.OCCLUSIONS)[index % 3]
        for position, row in enumerate(rows[:2]):
            shutil.copy(row["uri"], directory / f"{position}.jpg")
            for variant in (index // 3, index // 3 + 1):
                planted.draw_occlusion(row, kind, variant).save(
                    directory / f"{position}-{kind}-{variant}.jpg", quality=90
                )
    models = real_models | {"comparators": {"arcface": real_models["comparators"]["arcface"]}}
    faceworth.label(tmp_path / "photos", tmp_path / "out", report=False, **models)
    references = [row for row in read_rows_by_id(tmp_path / "out").values() if row["role"] == "reference"]
    occluded_subjects = {row["subject"] for row in references if "-" in row["sample_id"].partition("/")[2]}
    print(name, "subjects with an occluded reference", len(occluded_subjects))
    assert len({row["subject"] for row in references}) == len(groups)
    assert len(occluded_subjects) <= 0.1 * len(groups)


def test_studio_portraits_rarely_exceed_a_limit_that_the_measures_cannot_resolve(london):
    misses = [row["portrait_misses"] for row in read_rows_by_id(london).values() if row["role"] == "reference"]
    assert sum(bool({"pitch", "occlusion", "expression"}.intersection(names)) for names in misses) <= 2


def test_unaligned_images_are_not_taken_as_aligned(real_models, lfw, dataset):
    rows = faceworth.read_labels(lfw).to_pylist()[:12]
    shard = dataset.directory / "faces.tar"
    with tarfile.open(shard, "w") as archive:
        for row in rows:
            member = tarfile.TarInfo(row["sample_id"])
            data = encode_image(Image.open(row["uri"]).crop(row["box"]).resize((112, 112)))
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    options = {"references": [], "detector": real_models["detector"]}
    with pytest.raises(FaceworthError, match="not aligned.*--aligned no"):
        dataset.plan(shard, **options)
    with pytest.raises(FaceworthError, match="not aligned.*remove --detector none"):
        dataset.plan(shard, references=[])
    labels = dataset.label(shard, aligned="no", min_separation=-9, **options)
    assert all(row["face_count"] for row in labels.values())
