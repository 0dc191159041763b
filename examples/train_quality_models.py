"""Train three quality models on a run's train and validation splits, and rank them on its test subjects.

    python examples/train_quality_models.py RUN OUTPUT_DIRECTORY

They are support vector regression and a random forest on portrait measures and HOG, and the network of
`faceworth.train`. Each sees one image at a time, without a reference.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from skimage.feature import hog
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import faceworth
from faceworth.cli import main as run_cli

ANGLES = ["yaw", "pitch", "roll"]  # Their absolute values are features too.
MEASURES = [*ANGLES, "eye_distance", "sharpness", "exposure", "asymmetry"]
HOG_COMPONENT_COUNT = 20  # Few enough not to outweigh the measures
BIN_WIDTH = 10  # In points. The forest classifies the labels into bins.


@dataclass(frozen=True)
class Samples:
    """Rows of labels, and a row of features for each."""

    rows: pa.Table
    features: np.ndarray


def load_samples(run: Path, split: str, max_images: int) -> Samples:
    """Return up to `max_images` probes of one split."""
    dataset = faceworth.FaceDataset(run, split)
    indices = np.arange(len(dataset))
    if split != "test":  # Test probes stay in order, which keeps each subject's images together for mated pairs.
        np.random.default_rng(0).shuffle(indices)
    indices = indices[:max_images]

    gradients = []
    for index in indices:
        crop, _ = dataset[index]
        grey_crop = crop.mean(dim=0).numpy()
        gradients.append(hog(grey_crop, pixels_per_cell=(14, 14), cells_per_block=(2, 2)))
    rows = dataset.rows.take(indices)
    measures = np.column_stack([rows[name].fill_null(0) for name in MEASURES])
    absolute_angles = np.abs(measures[:, : len(ANGLES)])
    return Samples(rows, np.hstack([measures, absolute_angles, gradients]))


def load_training_samples(run: Path, max_images: int) -> Samples:
    """Return probes of the splits that `faceworth.train` fits too."""
    train = load_samples(run, "train", max_images)
    validation = load_samples(run, "validation", max_images)
    return Samples(pa.concat_tables([train.rows, validation.rows]), np.vstack([train.features, validation.features]))


def add_preprocessing(model: BaseEstimator) -> Pipeline:
    """Return a pipeline that standardises the measures and reduces the HOG features before `model`."""
    measure_count = len(MEASURES) + len(ANGLES)
    columns = [
        ("measures", StandardScaler(), slice(measure_count)),
        ("hog", PCA(HOG_COMPONENT_COUNT, random_state=0), slice(measure_count, None)),
    ]
    return make_pipeline(ColumnTransformer(columns), model)


def predict_with_svr(training: Samples, test: Samples) -> np.ndarray:
    """Return the scores of `test` from support vector regression on `training`."""
    model = add_preprocessing(SVR(C=10, epsilon=2))
    model.fit(training.features, training.rows["label"].to_numpy())
    return model.predict(test.features)


def predict_with_forest(training: Samples, test: Samples) -> np.ndarray:
    """Return the scores of `test` from a random forest on `training`.

    A score is the expected bin, which ranks more finely than the most probable one.
    """
    model = add_preprocessing(RandomForestClassifier(300, min_samples_leaf=3, n_jobs=-1, random_state=0))
    bin_indices = training.rows["label"].to_numpy() // BIN_WIDTH
    model.fit(training.features, bin_indices)
    bin_centres = (model.classes_ + 0.5) * BIN_WIDTH
    return model.predict_proba(test.features) @ bin_centres


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="read the labels in this output directory")
    parser.add_argument("scores", type=Path, help="write the network and the other models' scores to this directory")
    parser.add_argument("--max-images", type=int, default=10_000, help="load at most this many images of each split")
    return parser.parse_args()


def main() -> int:
    """Train and evaluate the models, and return the exit status."""
    arguments = parse_arguments()
    arguments.scores.mkdir(parents=True, exist_ok=True)
    training = load_training_samples(arguments.run, arguments.max_images)
    test = load_samples(arguments.run, "test", arguments.max_images)

    # `evaluate` compares all qualities on the probes that every one of them scores: here, the test probes.
    command = ["evaluate", str(arguments.run), f"--json={arguments.scores / 'edc.json'}"]
    for name, predict_scores in {"svr": predict_with_svr, "forest": predict_with_forest}.items():
        scores = predict_scores(training, test)
        table = test.rows.select(["dataset", "sample_id"]).append_column("score", [scores])
        scores_path = arguments.scores / f"{name}.parquet"
        pq.write_table(table, scores_path)
        command.append(f"--quality={name}={scores_path}")

    network_path = arguments.scores / "network.onnx"
    faceworth.train(arguments.run, network_path)
    command.append(f"--model=network={network_path}")
    return run_cli(command)


if __name__ == "__main__":
    raise SystemExit(main())
