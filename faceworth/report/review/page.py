"""Rendering the review page: its data as JSON, with the script and the style sheet that display it."""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from faceworth.report.review import thumbnails
from faceworth.report.review.suspects import Subject, SubjectPair, Suspects
from faceworth.report.templating import format_data_uri, read_template_file, render_template
from faceworth.schemas.run import Run

# They are joined into one script, in which each uses the definitions of the earlier ones.
_SCRIPT_FILES = ("decisions.js", "corrections.js", "items.js", "main.js")
_ITEM_KEY_BYTES = 8  # Collisions among the items of one page are then negligible.

type ImageId = tuple[str, str]  # The `dataset` and the `sample_id`
type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class ReviewPage:
    """The review page of one run.

    Attributes:
        run: The run.
        suspects: What to show.
        earlier_corrections: The run's table from `read_corrections`, which every saved table includes.
        label_command: The command that applies a table, up to the table's path. It is None if there is none.
    """

    run: Run
    suspects: Suspects
    earlier_corrections: pa.Table
    label_command: str | None

    def render_html(self) -> str:
        """Return the page."""
        script = "\n".join(read_template_file(f"review/{name}") for name in _SCRIPT_FILES)
        style = read_template_file("review/page.css")
        return render_template(
            "review/page.html",
            run=self.run,
            suspects=self.suspects,
            unavailable_image_count=self.count_unavailable_images(),
            earlier_correction_count=len(self.earlier_corrections),
            label_command=self.label_command,
            data=self._create_data(),
            script=script,
            script_hash=_format_policy_hash(script),
            style=style,
            style_hash=_format_policy_hash(style),
        )

    def count_unavailable_images(self) -> int:
        """Return the number of shown images that are missing, or have changed since they were labelled."""
        return self._thumbnails.count(None)

    def _create_data(self) -> JsonObject:
        """Return what the script reads. Items refer to subjects and faces by their indices."""
        photo_items = [self._describe_photo(row) for row in self.suspects.photos.to_pylist()]
        pair_items = [self._describe_pair(pair) for pair in self.suspects.pairs]
        face_rows = self._faces.select(["sample_id", "role"]).to_pylist()
        return {
            "runId": self.run.id,
            "labelCommand": self.label_command,
            "items": photo_items + pair_items,
            "subjects": self._describe_subjects(),
            "faces": [_describe_face(row, data) for row, data in zip(face_rows, self._thumbnails, strict=True)],
            "earlierCorrections": [_describe_correction(row) for row in self.earlier_corrections.to_pylist()],
        }

    def _describe_photo(self, row: JsonObject) -> JsonObject:
        resembled_subject = _get_resembled_subject(row)
        return {
            "kind": "photo",
            "key": _compute_item_key(["photo", row["dataset"], row["sample_id"]]),
            "image": self._describe_image(row),
            "face": self._face_indices[_get_image_id(row)],
            "flags": row["flags"],
            "similarity": row["subject_similarity"],
            "subject": self._subject_indices[_get_subject(row)],
            "resembledSubject": self._subject_indices[resembled_subject] if resembled_subject else None,
        }

    def _describe_pair(self, pair: SubjectPair) -> JsonObject:
        return {
            "kind": "pair",
            "key": _compute_item_key(["pair", *pair.smaller, *pair.larger]),
            "left": self._subject_indices[pair.smaller],
            "right": self._subject_indices[pair.larger],
        }

    def _describe_subjects(self) -> list[JsonObject]:
        subjects: dict[Subject, JsonObject] = {}
        for subject in self._subject_indices:
            subjects[subject] = {"dataset": subject.dataset, "name": subject.name, "faces": [], "images": []}
        for row in self.suspects.examples.select(["dataset", "subject", "sample_id"]).to_pylist():
            if _get_subject(row) in subjects:
                subjects[_get_subject(row)]["faces"].append(self._face_indices[_get_image_id(row)])
        for row in self.suspects.paired_images.to_pylist():
            subjects[_get_subject(row)]["images"].append(self._describe_image(row) | {"flags": row["flags"]})
        return list(subjects.values())

    def _describe_image(self, row: JsonObject) -> JsonObject:
        """Return the image's name in the input, which differs from that in the labels after a move to another set."""
        image_id = _get_image_id(row)
        dataset, sample_id = self._input_ids.get(image_id, image_id)
        return {"dataset": dataset, "sampleId": sample_id}

    @cached_property
    def _input_ids(self) -> dict[ImageId, ImageId]:
        input_ids = {}
        for row in self.earlier_corrections.to_pylist():
            input_ids[row["labelled_dataset"], row["labelled_sample_id"]] = _get_image_id(row)
        return input_ids

    @cached_property
    def _subject_indices(self) -> dict[Subject, int]:
        subjects: list[Subject] = []
        for row in self.suspects.photos.to_pylist():
            subjects.append(_get_subject(row))
            resembled_subject = _get_resembled_subject(row)
            if resembled_subject:
                subjects.append(resembled_subject)
        for pair in self.suspects.pairs:
            subjects.extend(pair)
        return {subject: index for index, subject in enumerate(dict.fromkeys(subjects))}

    @cached_property
    def _faces(self) -> pa.Table:
        """Each shown photo once. They are sorted by `uri`, so that an archive's members are read together."""
        columns = ["dataset", "sample_id", "role", "uri", "box", "landmarks", "image_digest"]
        photos = pa.concat_tables([self.suspects.photos.select(columns), self.suspects.examples.select(columns)])
        image_ids = _list_image_ids(photos)
        row_indices = {image_id: index for index, image_id in enumerate(image_ids)}
        return photos.take(pa.array(row_indices.values(), pa.int64())).sort_by("uri")

    @cached_property
    def _face_indices(self) -> dict[ImageId, int]:
        return {image_id: index for index, image_id in enumerate(_list_image_ids(self._faces))}

    @cached_property
    def _thumbnails(self) -> list[bytes | None]:
        return thumbnails.read_thumbnails(self._faces)


def _get_image_id(row: JsonObject) -> ImageId:
    return row["dataset"], row["sample_id"]


def _list_image_ids(photos: pa.Table) -> list[ImageId]:
    return list(zip(photos["dataset"].to_pylist(), photos["sample_id"].to_pylist(), strict=True))


def _get_subject(row: JsonObject) -> Subject:
    return Subject(row["dataset"], row["subject"])


def _get_resembled_subject(row: JsonObject) -> Subject | None:
    """Return the subject that the photo shows. Without `wrong_subject`, the columns name an alias of its own."""
    if "wrong_subject" not in row["flags"] or row["resembles_subject"] is None:
        return None
    return Subject(row["resembles_dataset"], row["resembles_subject"])


def _describe_face(row: JsonObject, thumbnail: bytes | None) -> JsonObject:
    return {
        "sampleId": row["sample_id"],
        "role": row["role"],
        "thumbnail": format_data_uri(thumbnail, thumbnails.MEDIA_TYPE) if thumbnail else None,
    }


def _describe_correction(row: JsonObject) -> JsonObject:
    correction = {"image": {"dataset": row["dataset"], "sampleId": row["sample_id"]}, "action": row["action"]}
    if row["action"] == "move":
        correction["target"] = {"dataset": row["subject_dataset"] or row["dataset"], "name": row["subject"]}
    return correction


def _compute_item_key(names: list[str]) -> str:
    """Return the key of an item's stored decision. It is a hash, so that the browser stores no person's name."""
    return hashlib.blake2b(json.dumps(names).encode(), digest_size=_ITEM_KEY_BYTES).hexdigest()


def _format_policy_hash(source: str) -> str:
    """Return the expression with which a Content Security Policy allows this inline `source` and no other."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
