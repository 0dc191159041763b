"""QualityScorer and FaceAligner, against `faceworth score`, plain onnxruntime and the description in docs/gate.md."""

import io
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from PIL import ExifTags, Image, ImageFilter

import faceworth
from faceworth import FaceAligner, FaceworthError, QualityScorer
from faceworth.training.quality_graph import append_head, build_feature_model
from faceworth.training.ridge import LinearModel
from tests.helpers import ROOT, encode_image, read_rows_by_id
from tests.inference import documented_alignment
from tests.inference.helpers import create_spec

THRESHOLDS = [
    {"quality": "model", "comparator": "arcface", "discard": 0.05, "min_quality": 12.5, "fnmr": 0.04, "run": 0},
    {"quality": "model", "comparator": "arcface", "discard": 0.2, "min_quality": 31.0, "fnmr": 0.01, "run": 0},
]
FOREIGN_CONVENTION = "bgr,mean=100,std=50"
NOISE = np.random.default_rng(0).integers(0, 256, (200, 240, 3), np.uint8)


def write_foreign_model(path, nodes="score = Identity(mean)"):
    """Write a model of 64 x 64 crops in which `mean` is the mean of the first channel."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13]>
        foreign (float[N,3,64,64] crops) => (float[N] score) <int64 zero = {{0}}, float half = {{0.5}}> {{
            channel = Gather<axis = 1>(crops, zero)
            mean = ReduceMean<axes = [1, 2], keepdims = 0>(channel)
            {nodes}
        }}""")
    onnx.save(model, path)
    return path


def create_rotation_tag():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def paste_photos(size, photos_by_position):
    image = Image.new("RGB", size, (90, 110, 130))
    for position, photo in photos_by_position.items():
        image.paste(photo, position)
    return image


@pytest.fixture(scope="module")
def portraits(data_directory):
    paths = sorted((data_directory / "data/lfw").rglob("*.jpg"))[::200]
    return [Image.open(path).convert("RGB") for path in paths]


@pytest.fixture(scope="module")
def files(portraits):
    """Encoded images by name. Together they need every kind of attempt of the search."""
    first, second, third, fourth, fifth, sixth = portraits
    group = {(0, 0): second.resize((160, 160)), (170, 40): third, (430, 150): fourth.resize((160, 160))}
    jpeg_images = {
        "plain": first,
        "blurred": second.filter(ImageFilter.GaussianBlur(9)),
        "tilted": third.rotate(35, Image.Resampling.BICUBIC),
        "group": paste_photos((601, 333), group),
        "large": fourth.resize((1300, 1300)),
        "large_with_small_face": paste_photos((2400, 1400), {(1500, 600): fifth}),
        "tiny_face": paste_photos((700, 500), {(400, 100): sixth.resize((36, 36))}),
        "tight_crop": first.crop((85, 85, 165, 185)),
        "grey": second.convert("L"),
        "cmyk": third.convert("CMYK"),
        "noise": Image.fromarray(NOISE),
    }
    files = {f"{name}.jpg": encode_image(image, "JPEG", quality=92) for name, image in jpeg_images.items()}
    sideways = fifth.crop((0, 20, 250, 230)).transpose(Image.Transpose.ROTATE_90)
    files["exif.jpg"] = encode_image(sideways, "JPEG", exif=create_rotation_tag())
    files["exif.tif"] = encode_image(sideways, "TIFF", exif=create_rotation_tag())
    files["crop_112.png"] = encode_image(sixth.crop((60, 60, 190, 190)).resize((112, 112)))
    files["rgba.png"] = encode_image(fourth.convert("RGBA"))
    files["palette.png"] = encode_image(fifth.convert("P"), transparency=bytes(range(256)))
    files["16_bit.png"] = encode_image(Image.fromarray(np.asarray(sixth.convert("L"), np.uint16) * 257))
    return files


@pytest.fixture(scope="module")
def trained_model(real_models, tmp_path_factory):
    """A model with the graph that `train` writes, whose quality rises with the norm of the embedding."""
    model = build_feature_model(create_spec(real_models["comparators"]["arcface"]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (features,) = session.run(None, {"crops": np.full((1, 3, 112, 112), 0.5, np.float32)})
    coefficients = np.zeros(features.shape[1])
    coefficients[0] = 25
    append_head(model, LinearModel(means=features[0], coefficients=coefficients, intercept=20))
    onnx.helper.set_model_props(model, {"thresholds": json.dumps(THRESHOLDS), "terms": "research only"})
    path = tmp_path_factory.mktemp("gate") / "quality.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def foreign_model(tmp_path_factory):
    return write_foreign_model(tmp_path_factory.mktemp("foreign") / "foreign.onnx")


@pytest.fixture(scope="module")
def scorer(trained_model, real_models):
    return QualityScorer(trained_model, detector=real_models["detector"])


@pytest.fixture(scope="module")
def results(scorer, files):
    return {name: scorer.score_image(data) for name, data in files.items()}


@pytest.fixture(scope="module")
def scored_rows(files, trained_model, foreign_model, real_models, tmp_path_factory):
    """The output of `faceworth score` for `files`."""
    photo_directory = tmp_path_factory.mktemp("photos")
    for name, data in files.items():
        (photo_directory / name).write_bytes(data)
    output_directory = tmp_path_factory.mktemp("scored")
    faceworth.score(
        photo_directory,
        output_directory,
        detector=real_models["detector"],
        models={"trained": trained_model, "foreign": foreign_model},
        preprocess={"foreign": FOREIGN_CONVENTION},
    )
    return read_rows_by_id(output_directory)


def test_encoded_image_gets_the_face_and_quality_of_the_score_command(results, scored_rows):
    assert [name for name, face in results.items() if face is None] == ["noise.jpg"]
    assert scored_rows["noise.jpg"]["status"] == "no_face"
    faces = {name: face for name, face in results.items() if face}
    assert np.std([face.quality for face in faces.values()]) > 5
    assert faces["group.jpg"].face_count == 3
    for name, face in faces.items():
        row = scored_rows[name]
        assert face.quality == pytest.approx(row["quality_trained"], abs=0.05), name
        assert face.box == pytest.approx(row["box"], abs=0.05), name
        assert np.ravel(face.landmarks) == pytest.approx(row["landmarks"], abs=0.05), name
        assert face.face_count == row["face_count"], name


@pytest.mark.filterwarnings("error")
def test_pillow_image_gets_the_quality_of_its_file(scorer, files, results):
    for name, data in files.items():
        if results[name]:
            image = Image.open(io.BytesIO(data))
            assert scorer.score_image(image).quality == pytest.approx(results[name].quality, abs=1), name
            assert ("transparency" in image.info) == (name == "palette.png")


def test_array_of_any_layout_gets_the_result_of_its_file(scorer, files, results):
    rgb = np.asarray(Image.open(io.BytesIO(files["plain.jpg"])))
    bgr = rgb[..., ::-1].copy()
    transparent = np.dstack([rgb, np.zeros(rgb.shape[:2], np.uint8)])
    for array in (rgb, bgr[..., ::-1], np.asfortranarray(rgb), transparent):
        assert scorer.score_image(array) == results["plain.jpg"]
    grey = np.asarray(Image.open(io.BytesIO(files["grey.jpg"])))
    for image in (grey, grey[..., None], bytearray(files["grey.jpg"]), memoryview(files["grey.jpg"])):
        assert scorer.score_image(image) == results["grey.jpg"]


def test_foreign_model_gets_its_stated_input_convention(foreign_model, real_models, files, scored_rows):
    scorer = QualityScorer(foreign_model, detector=real_models["detector"], preprocess=FOREIGN_CONVENTION)
    for name in ("plain.jpg", "large.jpg"):
        face = scorer.score_image(files[name])
        assert face.crop.shape == (64, 64, 3)
        assert face.quality == pytest.approx((face.crop[..., 2].mean() - 100) / 50, abs=1e-4)
        assert face.quality == pytest.approx(scored_rows[name]["quality_foreign"], abs=1e-3)


def test_foreign_model_without_a_convention_gets_the_unit_range_and_a_warning(foreign_model, caplog):
    scorer = QualityScorer(foreign_model, detector="none")
    face = scorer.score_image(NOISE)
    assert face.quality == pytest.approx(face.crop[..., 0].mean() / 255, abs=1e-5)
    assert "is assumed to be rgb,mean=0,std=255" in caplog.text
    assert scorer.thresholds == []
    assert scorer.terms is None


def test_crop_gives_the_same_quality_on_plain_onnxruntime(trained_model, results):
    face = results["tilted.jpg"]
    crops = face.crop.transpose(2, 0, 1)[None].astype(np.float32) / 255
    (qualities,) = onnxruntime.InferenceSession(trained_model).run(None, {"crops": crops})
    assert face.quality == pytest.approx(qualities[0], abs=0.01)
    assert "crop" not in repr(face)


def test_aligner_without_a_detector_keeps_an_aligned_crop(results):
    crop = results["plain.jpg"].crop
    face = FaceAligner("none").align_image(crop)
    np.testing.assert_array_equal(face.crop, crop)
    assert face.face_count is None


def test_detector_with_a_fixed_input_size_finds_the_same_face(data_directory, files, results):
    face = FaceAligner(data_directory / "models/scrfd_2.5g_kps.onnx").align_image(files["plain.jpg"])
    np.testing.assert_allclose(face.landmarks, results["plain.jpg"].landmarks, atol=4)


def test_documented_detection_and_alignment_equal_the_aligner(real_models, files):
    aligner = FaceAligner(real_models["detector"])
    documented_detector = documented_alignment.DocumentedDetector(real_models["detector"])
    for name in [name for name in files if name.endswith(".jpg")]:
        image = np.asarray(Image.open(io.BytesIO(files[name])).convert("RGB"))
        face = aligner.align_image(image)
        expected_face = documented_detector.find_face(image)
        assert (face is None) == (expected_face is None), name
        if face:
            tolerance = 0.002 * documented_alignment.compute_extent(expected_face)
            np.testing.assert_allclose(np.append(face.box, face.landmarks), expected_face, atol=tolerance, err_msg=name)
            expected_crop = documented_alignment.crop_face(image, np.array(face.landmarks))
            assert np.abs(face.crop.astype(int) - expected_crop).max() <= 1, name


def test_concurrent_calls_return_the_sequential_results(scorer, files, results):
    names = ["plain.jpg", "tilted.jpg", "noise.jpg", "exif.jpg"] * 3
    shared_images = {name: Image.open(io.BytesIO(files[name])) for name in names}  # Not yet loaded
    with ThreadPoolExecutor(8) as pool:
        from_bytes = pool.map(scorer.score_image, [files[name] for name in names])
        from_pillow = pool.map(scorer.score_image, [shared_images[name] for name in sorted(names)])
    assert list(from_bytes) == [results[name] for name in names]
    assert list(from_pillow) == [results[name] for name in sorted(names)]


def test_scorer_from_another_process_raises_instead_of_blocking(scorer, monkeypatch):
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(FaceworthError, match="before the process forked"):
        scorer.score_image(NOISE)


def test_metadata_is_read_from_the_file(scorer):
    assert scorer.thresholds == THRESHOLDS
    assert scorer.terms == "research only"


@pytest.mark.parametrize("shape", [(1, 1, 3), (4, 300, 3), (100, 100)])
def test_blank_image_has_no_face(scorer, shape):
    assert scorer.score_image(np.zeros(shape, np.uint8)) is None


INVALID_IMAGES = {
    "dtype is float64": NOISE / 255,
    "dtype is uint16": NOISE.astype(np.uint16),
    "shape is (3, 200, 240)": NOISE.transpose(2, 0, 1),
    "shape is (1, 200, 240, 3)": NOISE[None],
    "shape is (144000,)": NOISE.ravel(),
    "empty: 240 x 0": NOISE[:0],
    "empty: 0 x 0": Image.new("RGB", (0, 0)),
    "the file is empty": b"",
    "not an image in a known format": b"<html></html>",
    "truncated": encode_image(Image.fromarray(NOISE), "JPEG")[:3000],
    "file is truncated": Image.open(io.BytesIO(encode_image(Image.fromarray(NOISE), "JPEG")[:3000])),
    "limit of 210 megapixels": np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)),
    "larger than the limit": b"P6 20000 20000 255\n",
    "type is str": "photo.jpg",
    "type is NoneType": None,
}


@pytest.mark.parametrize("cause", INVALID_IMAGES)
def test_invalid_image_raises_an_error_with_the_cause(scorer, cause):
    with pytest.raises(FaceworthError, match=re.escape(cause)):
        scorer.score_image(INVALID_IMAGES[cause])


def test_invalid_model_raises_an_error_with_the_cause(trained_model, real_models, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(FaceworthError, match="no such weights file"):
        QualityScorer(tmp_path / "missing.onnx", "none")
    with pytest.raises(FaceworthError, match="not an ONNX file"):
        QualityScorer(tmp_path / "text.onnx", "none")
    with pytest.raises(FaceworthError, match="not a quality model"):
        QualityScorer(real_models["comparators"]["arcface"], "none")
    with pytest.raises(FaceworthError, match="model must be the path of a file"):
        QualityScorer(trained_model.read_bytes(), "none")
    with pytest.raises(FaceworthError, match="not an SCRFD detector"):
        FaceAligner(trained_model)
    with pytest.raises(FaceworthError, match="side must be an integer"):
        FaceAligner("none").align_image(NOISE, side=0)


def test_nan_from_a_model_raises_an_error(real_models, tmp_path):
    model = write_foreign_model(tmp_path / "root.onnx", "difference = Sub(mean, half) score = Sqrt(difference)")
    scorer = QualityScorer(model, "none", preprocess="mean=0,std=255")
    assert scorer.score_image(np.full((112, 112), 255, np.uint8)).quality == pytest.approx(0.5**0.5, abs=0.01)
    with pytest.raises(FaceworthError, match=r"root\.onnx returns nan"):
        scorer.score_image(np.zeros((112, 112), np.uint8))

    detector = onnx.load(real_models["detector"])
    for tensor in detector.graph.initializer:
        if len(tensor.dims) == 4:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(tensor.dims, np.nan, np.float32), tensor.name))
    onnx.save(detector, tmp_path / "detector.onnx")
    with pytest.raises(FaceworthError, match="the detector returns NaN"):
        FaceAligner(tmp_path / "detector.onnx").align_image(NOISE)


def test_documented_example_imports_no_large_library_and_writes_no_cache(trained_model, real_models, files, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/gate.md").read_text(), re.DOTALL)[1]
    (tmp_path / "quality.onnx").symlink_to(trained_model)
    (tmp_path / "det_500m.onnx").symlink_to(real_models["detector"])
    (tmp_path / "photo.jpg").write_bytes(files["plain.jpg"])
    script = example + "import sys; print({'torch', 'apache_beam', 'onnx', 'scipy', 'ncnn'} & set(sys.modules))"
    environment = os.environ | {"FACEWORTH_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert re.fullmatch(r"accepted: quality \d+\nset\(\)\n", output)
    assert not (tmp_path / "cache").exists()


def test_dir_lists_the_api():
    assert {"QualityScorer", "FaceAligner", "label", "score", "read_labels"} <= set(dir(faceworth))
