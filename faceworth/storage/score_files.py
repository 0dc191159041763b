"""`--write-scores`: one row for each pair of a probe and a reference."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from faceworth.scoring.embeddings import has_embedding
from faceworth.storage import filesystem

_SCORES_PER_ROW_GROUP = 1 << 20
_ID_COLUMNS = ("dataset", "sample_id", "reference_dataset", "reference_id")


def write_scores(
    path: str,
    probes: pa.Table,
    probe_embeddings: Mapping[str, np.ndarray],
    references: pa.Table,
    reference_embeddings: Mapping[str, np.ndarray],
) -> None:
    """Write each probe's score against its mated references and all anchors, under each comparator."""
    score_fields = {f"score_{name}": pa.float32() for name in probe_embeddings}
    schema = pa.schema(dict.fromkeys(_ID_COLUMNS, pa.string()) | {"mated": pa.bool_()} | score_fields)
    batch_size = max(_SCORES_PER_ROW_GROUP // len(references), 1)
    is_usable_reference = {name: has_embedding(embeddings) for name, embeddings in reference_embeddings.items()}
    with (
        filesystem.open_atomic(path) as file,
        pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=list(_ID_COLUMNS)) as writer,
    ):
        for start in range(0, len(probes), batch_size):
            batch = probes.slice(start, batch_size)
            is_mated = batch["subject_key"].to_numpy()[:, None] == references["subject_key"].to_numpy()
            is_scored = is_mated | np.asarray(references["anchor"])
            probe_rows, reference_rows = np.nonzero(is_scored)
            columns = [
                table[name].take(rows)
                for table, rows in ((batch, probe_rows), (references, reference_rows))
                for name in ("dataset", "sample_id")
            ]
            columns.append(pa.array(is_mated[is_scored]))
            for name, all_embeddings in probe_embeddings.items():
                embeddings = all_embeddings[start : start + batch_size]
                scores = (embeddings @ reference_embeddings[name].T)[is_scored]
                is_valid = has_embedding(embeddings)[probe_rows] & is_usable_reference[name][reference_rows]
                columns.append(pa.array(scores, mask=~is_valid))
            writer.write_table(pa.table(columns, schema=schema))
