"""Train three quality models on a run's train split, and rank them on the held-out subjects.

    python examples/train_quality_models.py RUN OUTPUT_DIRECTORY

They are support vector regression and a random forest on portrait measures and HOG, and the network of
`faceworth.train`. Each sees one image at a time, without a reference.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from skimage.feature import hog
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import faceworth
from faceworth.cli import main as run_cli

MEASURES = ["yaw", "pitch", "roll", "eye_distance", "sharpness", "exposure", "asymmetry"]


def load_split(run: Path, split: str, max_images: int) -> tuple[pa.Table, np.ndarray]:
    """Return the rows of labels, and their features."""
    dataset = faceworth.FaceDataset(run, split)
    # Held-out probes are taken in order, which keeps each subject's images together for mated pairs.
    order = np.random.default_rng(0).permutation(len(dataset)) if split == "train" else np.arange(len(dataset))
    crops = (dataset[index][0] for index in order[:max_images])
    rows = dataset.rows.take(order[:max_images])
    measures = np.column_stack([rows[name].fill_null(0) for name in MEASURES])
    gradients = [hog(crop.mean(dim=0).numpy(), pixels_per_cell=(14, 14), cells_per_block=(2, 2)) for crop in crops]
    return rows, np.hstack([measures, np.abs(measures[:, :3]), gradients])


def add_preprocessing(model):
    measure_count = len(MEASURES) + 3
    columns = [
        ("measures", StandardScaler(), slice(measure_count)),
        ("hog", PCA(20, random_state=0), slice(measure_count, None)),
    ]
    return make_pipeline(ColumnTransformer(columns), model)


def predict_with_svr(features: np.ndarray, labels: np.ndarray, test_inputs: np.ndarray) -> np.ndarray:
    return add_preprocessing(SVR(C=10, epsilon=2)).fit(features, labels).predict(test_inputs)


def predict_with_forest(features: np.ndarray, labels: np.ndarray, test_inputs: np.ndarray) -> np.ndarray:
    """Classify into bins of ten points. The expected class has a finer ranking than the most probable one."""
    forest = add_preprocessing(RandomForestClassifier(300, min_samples_leaf=3, n_jobs=-1, random_state=0))
    return 10 * forest.fit(features, labels // 10).predict_proba(test_inputs) @ forest.classes_ + 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="read the labels in this output directory")
    parser.add_argument("scores", type=Path, help="write the network and the other models' scores to this directory")
    parser.add_argument("--max-images", type=int, default=10_000, help="load at most this many images of each split")
    arguments = parser.parse_args()

    rows, features = load_split(arguments.run, "train", arguments.max_images)
    held_out = [load_split(arguments.run, split, arguments.max_images) for split in ("validation", "test")]
    test_rows = pa.concat_tables(split_rows for split_rows, _ in held_out)
    test_features = np.vstack([split_features for _, split_features in held_out])
    labels = rows["label"].to_numpy()
    predictions = {
        "svr": predict_with_svr(features, labels, test_features),
        "forest": predict_with_forest(features, labels, test_features),
    }
    arguments.scores.mkdir(parents=True, exist_ok=True)
    for name, scores in predictions.items():
        table = test_rows.select(["dataset", "sample_id"]).append_column("score", [scores])
        pq.write_table(table, arguments.scores / f"{name}.parquet")
    faceworth.train(arguments.run, network_path := arguments.scores / "network.onnx")
    # `evaluate` evaluates every quality on the probes that all of them score: here, the held-out ones.
    qualities = [f"--quality={name}={arguments.scores / name}.parquet" for name in predictions]
    qualities.append(f"--model=network={network_path}")
    return run_cli(["evaluate", str(arguments.run), *qualities, f"--json={arguments.scores / 'edc.json'}"])


if __name__ == "__main__":
    raise SystemExit(main())
