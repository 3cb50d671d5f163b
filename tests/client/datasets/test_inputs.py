"""Tests directory layouts, entry names, zones and photo keys."""

import json

import pytest

from patchid_client.datasets.deduplication import compute_photo_keys
from patchid_client.datasets.entries import Labels, ManifestEntry
from patchid_client.datasets.inputs import read_input, rename_relative_to_common_root
from patchid_client.datasets.zones import apply_zones
from patchid_common.errors import PatchIDError


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_class_layout_labels_photos_and_ignores_system_files(tmp_path):
    photo_names = "Real/a.JPG", "fake/Print/b.heic", "fake/c.png", "unlabelled.jpg"
    system_names = "Real/._a.JPG", "Real/.DS_Store", "Real/Thumbs.db", "__MACOSX/Real/a.JPG"
    create_empty_files(tmp_path, *photo_names, *system_names, "Real/scan.docx")
    (tmp_path / "Real/loop").symlink_to(tmp_path)
    entries, skipped = read_input(tmp_path)
    species = {entry.name: entry.labels.species for entry in entries}
    assert species == {"Real/a.JPG": "", "fake/Print/b.heic": "print", "fake/c.png": "unspecified"}
    assert [(file.name, file.code) for file in skipped] == [
        ("Real/scan.docx", "unsupported-suffix"),
        ("unlabelled.jpg", "missing-label"),
    ]


@pytest.mark.parametrize("root", ["clips", "re/clips"])
def test_dlc_layout_yields_labels_and_corners(tmp_path, root):
    images = ("alb_id/07.re0002/000001.jpg", "alb_id/07.re0002/000002.jpg", "x/01.or0001/1.jpg")
    create_empty_files(tmp_path / root / "images", *images)
    create_empty_files(tmp_path / root / "annotations", "alb_id/07.re0002.json", "x/01.or0001.json")
    region = {
        "shape_attributes": {"all_points_x": [1, 9, 9, 1], "all_points_y": [2, 2, 6, 6]},
        "region_attributes": {"field_name": "doc_quad"},
    }
    frames = {
        name: {"filename": name, "regions": [region]} for name in ("000001.jpg", "absent.jpg")
    }
    annotation_path = tmp_path / root / "annotations/alb_id/07.re0002.json"
    annotation_path.write_text(json.dumps({"_via_img_metadata": frames}))
    annotated, unannotated, laminated = read_input(tmp_path)[0]
    assert annotated.labels == Labels("screen", "alb_id/07", layout="alb_id")
    assert (annotated.corners, unannotated.corners) == (((1, 2), (9, 2), (9, 6), (1, 6)), None)
    assert laminated.labels.species == "print-glossy"


def test_relative_names_cannot_escape_output_directory(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/m.csv").write_text(f"path\n../a.jpg\n{tmp_path}/x/b.jpg\n")
    entries, _ = read_input(tmp_path / "lists/m.csv", require_labels=False)
    assert [entry.name for entry in rename_relative_to_common_root(entries)] == ["a.jpg", "x/b.jpg"]


def test_zones_apply_to_matching_and_unlisted_layouts(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,layout\na,real,A\nb,real,B\nc,real,\n")
    entries, _ = read_input(tmp_path / "list.csv")
    zones_path = tmp_path / "zones.csv"
    zones_path.write_text("Layout;Left;Top;Right;Bottom\na;0;0;0,5;50%\n")
    box = (0, 0, 0.5, 0.5)
    assert [entry.zones for entry in apply_zones(entries, zones_path)] == [(box,)] * 3
    zones_path.write_text(zones_path.read_text() + "b;;;;\n")
    assert [entry.zones for entry in apply_zones(entries, zones_path)] == [(box,), (), (box,)]


def test_zones_reject_coordinates_outside_unit_square(tmp_path):
    (zones_path := tmp_path / "zones.csv").write_text("left,top,right,bottom\n10,10,200,90\n")
    with pytest.raises(PatchIDError, match="row 2") as raised:
        apply_zones([], zones_path)
    assert raised.value.code == "invalid-zone"


def test_photo_key_is_compatible_with_existing_stores(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(b"photo")
    corners = (1.0, 2.0), (9.0, 2.0), (9.0, 6.0), (1.0, 6.0)
    entry = ManifestEntry("a.jpg", path, Labels(), corners, ((0.0, 0.0, 0.5, 0.5),))
    expected_key = "cf1d75896af153cb8262b86da312d660a1bc2a002954bff27ff7a6c3f358c21f"
    assert compute_photo_keys([entry]) == ({expected_key: entry}, [])
