import csv
import io
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from sklearn.datasets import load_sample_images

import patchid
from patchid_client import Detector, PatchIDError
from patchid_client.datasets.inputs import read_input
from patchid_client.datasets.manifest import write_manifest
from patchid_client.feature_store.reader import Store
from patchid_client.preprocessing.prepare import prepare_store
from patchid_common.config.recipe import RecipeOptions
from patchid_common.model.calibration import compute_validation_rates, select_operating_threshold
from patchid_common.model.quality_checks import check_patch_features
from patchid_common.model.verdict import VerdictClassifier
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings


def create_natural_images():
    return [Image.fromarray(pixels).resize((1200, 800)) for pixels in load_sample_images().images]


def create_non_id_images():
    menu = Image.new("RGB", (1400, 900), "ivory")
    for line_index in range(12):
        origin = (60, 40 + 68 * line_index)
        ImageDraw.Draw(menu).text(origin, "Soup of the day, 4.50", "black", font_size=40)
    menu_on_table = Image.new("RGB", (1700, 1200), "saddlebrown")
    menu_on_table.paste(menu, (150, 150))
    degenerate_sizes = (1, 1), (40, 30), (3000, 20), (40000, 300), (70, 70)
    return [
        *(Image.new("RGB", (1200, 800), colour) for colour in ("white", "black", "steelblue")),
        *(Image.new("RGB", size, "grey") for size in degenerate_sizes),
        Image.fromarray(np.random.default_rng(0).integers(0, 255, (800, 1200, 3), np.uint8)),
        *create_natural_images(),
        menu,
        menu_on_table,
    ]


def add_glare(pixels):
    return cv2.circle(pixels.copy(), (1000, 660), 300, (255, 255, 255), -1)


def test_score_is_identical_for_path_bytes_and_image(detector, bona_fide_path, attack_path):
    expected = detector.score(bona_fide_path)
    assert (expected.verdict, expected.synthetic, expected.patches) == ("real", True, 24)
    rotated_png, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(bona_fide_path) as image:
        rotated_image = image.transpose(Image.Transpose.ROTATE_90)
        rotated_image.save(rotated_png, "PNG", exif=exif, compress_level=1)
        for source in (str(bona_fide_path), bona_fide_path.read_bytes(), image):
            assert detector.score(source) == expected
        # These sources are not JPEGs, so their `capture.jpeg_quality` differs.
        for source in (image.convert("RGBA"), Image.open(rotated_png)):
            assert replace(detector.score(source), capture=expected.capture) == expected
        assert image.getpixel((0, 0)), "the caller's image must remain open"
    assert detector.score(attack_path).verdict == "fake"


def test_score_rejects_numpy_array(detector):
    with pytest.raises(TypeError, match="ndarray"):
        detector.score(np.zeros((9, 9, 3)))


def test_result_reports_code_species_and_card_geometry(
    detector, specimen_directory, bona_fide_path, attack_path
):
    bona_fide, attack = detector.score(bona_fide_path), detector.score(attack_path)
    assert (bona_fide.code, bona_fide.attack) == ("no-copy-detected", None)
    assert "Edits to the portrait or the text are not checked" in bona_fide.reason
    assert (attack.code, attack.attack) == ("copy-detected", "screen")
    with (specimen_directory / "regions.csv").open() as file:
        card_row = next(row for row in csv.DictReader(file) if row["photo"] == "real/00000-0.jpg")
    expected_corners = np.array(card_row["corners"].split(), float)
    assert np.ravel(bona_fide.corners) == pytest.approx(expected_corners, abs=20)
    expected_width = np.ptp(bona_fide.corners, axis=0)[0]
    assert bona_fide.capture.card_width == pytest.approx(expected_width, rel=0.03)


def test_score_is_stable_under_90_degree_rotation(detector, specimen_directory):
    score_differences = []
    for path in sorted(specimen_directory.glob("real/*-0.jpg"))[:4]:
        upright_score, *rotated_scores = (
            detector.score(Image.open(path).rotate(angle, expand=True)).score
            for angle in (0, 90, 270)
        )
        score_differences += [abs(score - upright_score) for score in rotated_scores]
    assert np.mean(score_differences) < 0.05


@pytest.mark.parametrize(
    "recipe_overrides", [{}, {"cropping": "whole-image", "anonymization": "none"}]
)
def test_blank_tiny_and_non_id_images_get_cannot_assess(
    create_permissive_detector, bona_fide_path, recipe_overrides
):
    detector = create_permissive_detector(**recipe_overrides)
    if not recipe_overrides:
        assert detector.score(bona_fide_path).verdict == "real"
    thumbnail = Image.open(bona_fide_path).resize((160, 120))
    for source in (*create_non_id_images(), thumbnail, b"", b"%PDF-1.7"):
        result = detector.score(source)
        assert result.verdict == "cannot-assess", source
        assert "--" not in result.reason, "reviewers cannot set command-line options"


def test_natural_images_get_not_an_id(detector):
    for image in create_natural_images():
        result = detector.score(image)
        assert result.code == "not-an-id"
        assert "closer" not in result.reason


@pytest.mark.parametrize(
    ("degrade_pixels", "expected_code"),
    [
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 4), "blurred"),
        (lambda pixels: cv2.blur(pixels, (25, 1)), "blurred"),
        (add_glare, "glare"),
        (lambda pixels: pixels // 5, "too-dark"),
        (lambda pixels: cv2.resize(pixels, None, fx=0.45, fy=0.45), "too-small"),
        (
            lambda pixels: cv2.resize(pixels, None, fx=0.22, fy=0.22, interpolation=cv2.INTER_AREA),
            "too-small",
        ),
    ],
)
def test_degraded_photo_fails_quality_check(
    create_permissive_detector, bona_fide_path, degrade_pixels, expected_code
):
    image = Image.fromarray(degrade_pixels(np.asarray(Image.open(bona_fide_path))))
    result = create_permissive_detector().score(image)
    assert (result.verdict, result.code) == ("cannot-assess", expected_code)


def test_low_resolution_card_requires_score_margin(create_permissive_detector, bona_fide_path):
    model = create_permissive_detector().model
    image = Image.open(bona_fide_path).resize((1120, 840))
    assert Detector(VerdictClassifier(model, 0.9)).score(image).code == "too-small"
    assert Detector(VerdictClassifier(model, 0.4)).score(image).verdict == "fake"
    low_score_model = replace(model, head=np.append(model.head[:-1], -1))
    assert Detector(VerdictClassifier(low_score_model, 0.9)).score(image).verdict == "real"


def test_patch_check_requires_six_patches(detector, specimen_store):
    store = Store(specimen_store)
    features = next(store.read_features(store.photos))
    rejection = check_patch_features(features[:5], detector.model)
    assert rejection.code == "too-few-patches"
    assert "5" in rejection.message
    assert check_patch_features(features[:6], detector.model) is None


def test_training_counts_cannot_assess_test_photos_by_class(
    specimen_directory, specimen_store, tmp_path
):
    shutil.copytree(specimen_store, tmp_path / "store")
    entries, _ = read_input(specimen_directory)
    Image.new("RGB", (900, 600), "grey").save(tmp_path / "blank.png")
    Image.fromarray(add_glare(np.asarray(Image.open(entries[0].path)))).save(tmp_path / "glare.png")
    for name, entry in (("blank.png", entries[3]), ("glare.png", entries[0])):
        labels = replace(entry.labels, cardholder="new-cardholder", split="test")
        entries.append(replace(entry, path=tmp_path / name, labels=labels))
    write_manifest(tmp_path / "all.csv", entries)
    prepare_store(tmp_path / "all.csv", tmp_path / "store", RecipeOptions(max_patches=24).resolve())
    settings = SimulationSettings(out=tmp_path, rounds=1)
    datasets = list(settings.partition_store(Store(tmp_path / "store"), 2).values())
    run_result = train_federated(datasets, settings.create_training_config(datasets), settings)
    unassessed_counts, photo_counts = run_result.test.unassessed.T
    assert unassessed_counts.tolist() == [1, 1]
    assert photo_counts[0] == photo_counts[1] > 1


def test_max_bpcer_threshold_holds_on_unseen_cardholders(detector):
    generator, bin_edges = np.random.default_rng(0), np.linspace(0, 1, 401)
    violations = []
    for _ in range(40):
        bona_fide_scores, attack_scores = generator.beta(2, 8, 1000), generator.beta(8, 2, 1000)
        counts = np.array(
            [np.histogram(scores, bin_edges)[0] for scores in (bona_fide_scores, attack_scores)],
            dtype=float,
        )
        rates = compute_validation_rates(counts, counts, np.array([1000, 1000]), bin_edges, 0.5)
        metadata = detector.model.description.model_copy(update={"validation": rates})
        threshold = select_operating_threshold(metadata, 0.01, None)
        violations.append((generator.beta(2, 8, 10**5) >= threshold).mean() > 0.01)
        assert (attack_scores < threshold).mean() < 0.3
    assert np.mean(violations) <= 0.05

    noisy_rates = rates.model_copy(update={"noise": 0.02})
    noisy_metadata = metadata.model_copy(update={"validation": noisy_rates})
    with pytest.raises(PatchIDError) as raised:
        select_operating_threshold(noisy_metadata, 0.01, None)
    assert raised.value.code == "validation-too-small"


@pytest.mark.parametrize("max_bpcer", [0, 0.0, -0.1, 1, float("nan")])
def test_python_api_rejects_out_of_range_max_bpcer(model_file, bona_fide_path, max_bpcer):
    with pytest.raises(PatchIDError) as load_error:
        Detector.load(model_file, max_bpcer=max_bpcer)
    with pytest.raises(PatchIDError) as score_error:
        patchid.score(model_file, bona_fide_path, max_bpcer=max_bpcer)
    assert load_error.value.code == score_error.value.code == "max-bpcer-invalid"
