"""Selecting the images of an evaluation from a run's labels, before any quality is computed."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa

from faceworth.evaluation import sampling
from faceworth.evaluation.image_selection import ImageSelection
from faceworth.evaluation.protocol_selection import select_protocol_pairs
from faceworth.evaluation.protocols import load_protocol
from faceworth.evaluation.quality_columns import list_quality_columns
from faceworth.evaluation.sampling import SubjectScan
from faceworth.evaluation.selection import RowSelection, find_training_subjects
from faceworth.evaluation.sources import ExternalScores
from faceworth.evaluation.subject_selection import SubjectSelection
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.options import PathLike
from faceworth.storage.run_reader import RunReader, hash_subjects


@dataclass(frozen=True, eq=False)
class ImageSelector:
    """The options that determine which images of a run are evaluated.

    Attributes:
        reader: The run.
        split: The only split to evaluate, or None for all.
        seed: The seed of the sample of a large run.
        keep_flagged: Whether to include flagged rows.
        keep_trained: Whether to include the subjects in `training_digests`.
        training_digests: The training subjects of the evaluated models.
        external: Other algorithms' scores. An image needs a score from each.
        extra_columns: The columns that the images keep besides the run's qualities.
    """

    reader: RunReader
    split: str | None = None
    seed: int = 0
    keep_flagged: bool = False
    keep_trained: bool = False
    training_digests: Sequence[TrainingDigest] = ()
    external: Sequence[ExternalScores] = ()
    extra_columns: Sequence[str] = ()

    def select_images(self, pairs: PathLike | None = None, scan: SubjectScan | None = None) -> list[ImageSelection]:
        """Return the images of the list `pairs`, or else those of the run's .bin inputs and those of its subjects.

        Args:
            pairs: The path of a protocol.
            scan: The sum of `scan_labels` over all files of labels, if the caller has computed it.

        Raises:
            FaceworthError: If the protocol is invalid, or the run has no pairs.
        """
        selections: list[ImageSelection] = []
        protocol = load_protocol(self.reader, pairs)
        if protocol is not None:
            protocol_selection = select_protocol_pairs(
                self.reader,
                protocol,
                columns=self._columns,
                split=self.split,
                external=self.external,
                training_digests=self.training_digests,
                seed=self.seed,
            )
            selections.append(protocol_selection)
        if self.reader.run.has_labels and not pairs:
            if scan is None:
                scan = self._scan_tables(self._iter_scanned_tables())
            selections.append(self._select_subjects(scan))
        if not selections:
            raise FaceworthError(
                f"{self.reader.output_directory} is the output of `faceworth score`, which knows no mated pairs; "
                "pass --pairs"
            )
        return selections

    def scan_labels(self, labels: pa.Table) -> SubjectScan:
        """Select and sample the rows of one file of labels with `_row`."""
        return sampling.scan_labels(labels, self.reader.run, self._row_selection, self._columns, self.seed)

    @cached_property
    def _row_selection(self) -> RowSelection:
        digests = () if self.keep_trained else self.training_digests
        training_subjects = find_training_subjects(self.reader, digests, self.seed)
        return RowSelection(self.split, self.keep_flagged, training_subjects, self.external)

    @property
    def _columns(self) -> list[str]:
        return ["dataset", *list_quality_columns(self.reader.run), *self.extra_columns]

    def _iter_scanned_tables(self) -> Iterator[pa.Table]:
        scanned_columns = sampling.list_scanned_columns(self.reader.run)
        return self.reader.iter_tables([*scanned_columns, *self._columns])

    def _scan_tables(self, tables: Iterable[pa.Table]) -> SubjectScan:
        scans = map(self.scan_labels, tables)
        return reduce(operator.add, scans)

    def _select_subjects(self, scan: SubjectScan) -> SubjectSelection:
        """Return the probes of `scan` with their references, less those of subjects flagged `wrong_reference`."""
        references = self._select_references(scan)
        exclusions = scan.exclusions.copy()
        if not self.keep_flagged:
            flagged_subjects = np.array(list(scan.subjects_with_wrong_reference), np.uint64)
            is_flagged = np.isin(references["_subject"].to_numpy(), flagged_subjects)
            references = references.filter(~is_flagged)
            if is_flagged.any():
                exclusions["reference", "wrong_reference"] += int(is_flagged.sum())
        return SubjectSelection.create(scan, references, exclusions, self.seed)

    def _select_references(self, scan: SubjectScan) -> pa.Table:
        """Return the references that the sampled probes are compared with."""
        references = scan.references.rows
        probe_subjects = np.unique(scan.probes.rows["_subject"].to_numpy())
        if self.external and len(references) == scan.references.max_rows:
            # The scored subjects may be a small part of a large run, whose sampled references are then of others.
            references = self._scan_tables(self._iter_rows_of_subjects(probe_subjects)).references.rows
        is_sampled = len(scan.probes.rows) < scan.probes.candidate_count
        if self.split or self.external or is_sampled:
            return references.filter(np.isin(references["_subject"].to_numpy(), probe_subjects))
        return references

    def _iter_rows_of_subjects(self, subjects: np.ndarray) -> Iterator[pa.Table]:
        for table in self._iter_scanned_tables():
            yield table.filter(np.isin(hash_subjects(table, self.seed), subjects))
