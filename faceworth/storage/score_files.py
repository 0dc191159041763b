"""`--write-scores`: one row for each pair of a probe and a reference."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.scoring.embeddings import has_embedding, split_by_comparator
from faceworth.scoring.image_rows import ImageRows

_SCORES_PER_ROW_GROUP = 1 << 20  # Bounds the memory of one batch to some tens of MB
_ID_COLUMNS = ("dataset", "sample_id", "reference_dataset", "reference_id")


def write_scores(
    path: str, probes: ImageRows, reference_shards: Iterable[ImageRows], dimensions: Mapping[str, int]
) -> None:
    """Write each probe's score against its mated references and all anchors, under each comparator."""
    fields = dict.fromkeys(_ID_COLUMNS, pa.string())
    fields["mated"] = pa.bool_()
    for name in dimensions:
        fields[f"score_{name}"] = pa.float32()
    schema = pa.schema(fields)
    with (
        filesystem.open_atomic(path) as file,
        pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=list(_ID_COLUMNS)) as writer,
    ):
        for references in reference_shards:
            if len(references) == 0:
                continue
            batch_size = max(_SCORES_PER_ROW_GROUP // len(references), 1)
            for start in range(0, len(probes), batch_size):
                batch = probes.take(np.arange(start, min(start + batch_size, len(probes))))
                writer.write_table(pa.table(_score_pairs(batch, references, dimensions), schema=schema))


def _score_pairs(probes: ImageRows, references: ImageRows, dimensions: Mapping[str, int]) -> list[pa.Array]:
    is_mated = probes.get_values("subject_key")[:, None] == references.get_values("subject_key")
    is_scored = is_mated | references.get_mask("anchor")
    probe_rows, reference_rows = np.nonzero(is_scored)
    columns = [
        probes.table["dataset"].take(probe_rows),
        probes.table["sample_id"].take(probe_rows),
        references.table["dataset"].take(reference_rows),
        references.table["sample_id"].take(reference_rows),
        pa.array(is_mated[is_scored]),
    ]
    reference_views = split_by_comparator(references.embeddings, dimensions)
    for name, embeddings in split_by_comparator(probes.embeddings, dimensions).items():
        scores = (embeddings @ reference_views[name].T)[is_scored]
        is_valid = has_embedding(embeddings)[probe_rows] & has_embedding(reference_views[name])[reference_rows]
        columns.append(pa.array(scores, mask=~is_valid))
    return columns
