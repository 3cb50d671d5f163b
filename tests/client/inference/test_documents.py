"""Verdicts on PDFs and multi-page files, and out-of-memory errors, with a released model."""

import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

from patchid import Detector, prepare
from patchid_client.backbones.extractors import MeanTokenExtractor
from patchid_client.feature_store.reader import Store
from patchid_client.serving.service import create_app
from patchid_client.serving.settings import ServiceSettings
from patchid_simulations.synthetic.dataset import SpecimenSettings, write_specimens
from pdfs import FULL_IMAGE, FULL_IMAGE_BOX, PdfBuilder, encode_frames

MODEL_PATH = Path(__file__).parents[2] / "released/0.2.0/bank/latest/model.safetensors"
SECOND_IMAGE = FULL_IMAGE.replace("I0", "I1")


@pytest.fixture(scope="module")
def released_detector():
    return Detector.load(MODEL_PATH)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The JPEGs of a bona fide photo and of a print attack."""
    directory = tmp_path_factory.mktemp("documents") / "specimens"
    write_specimens(directory, SpecimenSettings(cardholders=1))
    return [next(directory.rglob(f"00000-{index}.jpg")).read_bytes() for index in (0, 2)]


@pytest.fixture(scope="module")
def results(released_detector, photos):
    bona_fide, attack = map(released_detector.score, photos)
    assert (bona_fide.verdict, attack.verdict) == ("real", "fake")
    return bona_fide, attack


def test_scan_on_letterhead_gets_result_of_its_image(released_detector, photos, results):
    logo = Image.radial_gradient("L")
    letterhead = "q 60 0 0 60 20 760 cm /I1 Do Q BT /F 14 Tf 30 305 Td (Scanned at the bank) Tj ET"
    content = PdfBuilder(photos[0], logo).add_page(FULL_IMAGE + letterhead).build()
    assert released_detector.score(content) == results[0]


def test_attack_in_stamp_decides_verdict_over_http(released_detector, photos, results):
    builder = PdfBuilder(*photos)
    builder.add_page(FULL_IMAGE, builder.add_stamp("/I1", FULL_IMAGE_BOX))
    app = create_app(released_detector, ServiceSettings(), None)
    with TestClient(app, "http://localhost") as client:
        response = client.post("/v1/score", content=b"\xef\xbb\xbf" + builder.build())
    assert (response.json()["verdict"], response.json()["score"]) == ("fake", results[1].score)


@pytest.mark.parametrize("container", ["PDF", "TIFF"])
def test_attack_on_second_page_decides_verdict(released_detector, photos, results, container):
    content = PdfBuilder(*photos).add_page().add_page(SECOND_IMAGE).build()
    if container == "TIFF":
        content = encode_frames("TIFF", *(Image.open(io.BytesIO(photo)) for photo in photos))
    result = released_detector.score(content)
    assert (result.verdict, result.score) == ("fake", results[1].score)
    assert result.reason.startswith("Page 2 of 2")


@pytest.mark.parametrize(
    ("operators", "has_second_page", "expected_code"),
    [
        ("1 g 200 450 150 100 re f", False, "partly-in-view"),
        ("q 120 0 0 90 20 60 cm /I1 Do Q", False, "several-cards"),
        ("", True, "unreadable"),
    ],
    ids=["covered-card", "small-second-card", "unusable-second-page"],
)
def test_bona_fide_part_does_not_make_file_real(
    released_detector, photos, operators, has_second_page, expected_code
):
    builder = PdfBuilder(*photos).add_page(FULL_IMAGE + operators)
    if has_second_page:
        builder.add_page("0 0 300 300 re f")
    result = released_detector.score(builder.build())
    assert (result.verdict, result.code) == ("cannot-assess", expected_code)


def test_prepare_skips_file_with_several_pages(photos, tmp_path):
    (directory := tmp_path / "photos/real").mkdir(parents=True)
    (directory / "one.pdf").write_bytes(PdfBuilder(photos[0]).add_page().build())
    builder = PdfBuilder(*photos).add_page().add_page(SECOND_IMAGE)
    (directory / "two.pdf").write_bytes(builder.build())
    prepare(directory.parent, tmp_path / "store", max_patches=8, distinct_cardholders=True)
    store = Store(tmp_path / "store")
    assert (len(store.photos), len(store.rejected)) == (1, 1)


@pytest.mark.parametrize(
    "exhaust_memory",
    [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: cv2.repeat(np.eye(999), 2**20, 2**15)],
    ids=["torch", "opencv"],
)
def test_batch_continues_after_failed_allocation(
    run_cli, photos, tmp_path, monkeypatch, exhaust_memory
):
    extract_batch, failures = MeanTokenExtractor._extract_batch, iter([exhaust_memory])

    def fail_once(extractor, images):
        next(failures, lambda: None)()
        return extract_batch(extractor, images)

    monkeypatch.setattr(MeanTokenExtractor, "_extract_batch", fail_once)
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).write_bytes(photos[0])
    lines = run_cli("score", MODEL_PATH, tmp_path, "--json").splitlines()
    assert sorted(json.loads(line)["code"] for line in lines) == ["no-copy-detected", "too-large"]
