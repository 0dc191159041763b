"""The result of each stage of the graph. The types are distinct, so Beam rejects stages in a wrong order."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from faceworth.schemas.job import Block, InferenceConfig, Job, Partition
from faceworth.schemas.run import Calibration

_MAX_ERROR_MESSAGES = 100  # Messages can contain paths, and only the most frequent one is reported.


@dataclass(frozen=True)
class InputCounts:
    """What the listing found."""

    image_count: int
    subject_count: int
    expected_reference_count: int
    skipped_reference_count: int  # Entries of the reference list whose subject is not in the input
    notes: tuple[str, ...] = ()  # How the inputs were understood


@dataclass(frozen=True)
class Plan:
    """The validated inputs and the work that remains: the output of `PlanRun`."""

    job: Job
    config: InferenceConfig
    table_names: dict[str, str]  # FACE_TABLE and each comparator -> its directory in embeddings/
    extra_schema: pa.Schema  # The manifests' pass-through columns
    counts: InputCounts
    pending_image_count: int
    fingerprint: str
    partitions: tuple[Partition, ...]
    pending_blocks: tuple[Block, ...]
    is_up_to_date: bool  # Whether the published run is the complete result of this plan
    removal_allowance: int | None = None  # How many more images may be unreadable without a check of the earlier run

    def omit_tasks(self) -> Self:
        """Return a copy for use as a side input, without the fields that grow with the number of images."""
        return replace(self, partitions=(), pending_blocks=())


@dataclass(frozen=True)
class StageResult:
    """A plan whose embeddings are stored, and the dimension of each comparator's."""

    plan: Plan
    dimensions: dict[str, int]

    @property
    def job(self) -> Job:
        """The plan's job."""
        return self.plan.job

    def omit_tasks(self) -> Self:
        """Return a copy for use as a side input, without the fields that grow with the number of images."""
        return replace(self, plan=self.plan.omit_tasks())


@dataclass(frozen=True)
class StoredRun(StageResult):
    """Every image's primary face, embeddings and SER-FIQ are stored: the output of `EmbedBlocks`."""


@dataclass(frozen=True)
class GroupedRun(StageResult):
    """One task can read all images of a subject, and the identity model is stored: the output of `GroupBySubject`."""


@dataclass(frozen=True)
class EmbeddedRun(StageResult):
    """The plan's blocks name the subject's face in each image, and it is stored: the output of `EmbedFaces`."""


@dataclass(frozen=True)
class ResolvedRun(StageResult):
    """Each image is checked against its subject, whose centroid is stored: the output of `ResolveSubjects`."""

    query_counts: tuple[int, ...]  # The centroids and outliers of each range


@dataclass(frozen=True)
class MatchedRun(StageResult):
    """Every subject's aliases and every outlier's match are stored: the output of `MatchSubjects`."""


@dataclass(frozen=True)
class GalleryRun(StageResult):
    """Every image's role and the gallery are stored: the output of `GatherReferences`."""


@dataclass(frozen=True)
class CalibratedRun(StageResult):
    """Every probe's mean scores are stored, and the calibration is known: the output of `ScoreProbes`."""

    calibration: dict[str, Calibration]


@dataclass(frozen=True)
class BlockResult:
    """The outcome of one or more stored blocks. `+` merges two."""

    status_counts: Counter[str] = field(default_factory=Counter)
    error_counts: Counter[str] = field(default_factory=Counter)  # Only the most frequent messages
    embedded_count: int = 0  # Images that went through a network in this run
    invalid_blocks: tuple[Block, ...] = ()  # Stored blocks that must be computed again, and are not counted

    @classmethod
    def from_faces(cls, faces: pa.Table, embedded_count: int = 0) -> "BlockResult":
        """Return the result of a block whose stored `faces` have a `status` and an `error`."""
        errors = faces["error"].drop_null()
        return cls(Counter(faces["status"].to_pylist()), Counter(errors.to_pylist()), embedded_count)

    def __add__(self, other: "BlockResult") -> "BlockResult":
        frequent_errors = (self.error_counts + other.error_counts).most_common(_MAX_ERROR_MESSAGES)
        return BlockResult(
            status_counts=self.status_counts + other.status_counts,
            error_counts=Counter(dict(frequent_errors)),
            embedded_count=self.embedded_count + other.embedded_count,
            invalid_blocks=self.invalid_blocks + other.invalid_blocks,
        )


@dataclass(frozen=True)
class LabelCounts:
    """The number of rows with each value of the labels' categorical columns. `+` merges two."""

    row_counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # (column, value) -> rows

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        return LabelCounts(self.row_counts + other.row_counts)
