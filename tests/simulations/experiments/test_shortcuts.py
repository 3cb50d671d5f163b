from dataclasses import replace

import numpy as np
import pytest

from patchid_client.datasets.entries import ImageMetadata, Labels
from patchid_client.feature_store.reader import StoredPhoto
from patchid_simulations.experiments.shortcuts import check_shortcuts
from stores import create_gaussian_store


@pytest.mark.parametrize(
    ("attribute", "attack_metadata"),
    [
        (None, {}),
        ("resolution", {"pixels": 5}),
        ("JPEG quality", {"jpeg_quality": 70}),
        ("masked share", {"masked_share": 0.9}),
        ("site", {}),
    ],
)
def test_shortcut_check_flags_only_leaking_attribute(attribute, attack_metadata):
    generator, photos = np.random.default_rng(0), []
    for index in range(120):
        metadata = ImageMetadata(12, 900, 90, generator.uniform(0.3, 0.6), False, "")
        labels = Labels("print" * (index % 2), str(index // 2))
        if labels.is_attack:
            metadata = replace(metadata, **attack_metadata)
        photos.append(StoredPhoto("", labels, 1, metadata))
    sites = [str(index % 2 if attribute == "site" else index // 40) for index in range(120)]
    results = check_shortcuts(photos, sites)
    flagged = {name for name, result in results.items() if result.gives_label_away}
    assert flagged == ({attribute, "these together"} if attribute else set())


@pytest.mark.filterwarnings("error")
def test_shortcut_check_returns_chance_eer_for_single_attack_cardholder(tmp_path):
    photos = [
        photo
        for photo in create_gaussian_store(tmp_path / "store", cardholder_count=6).photos
        if not photo.labels.is_attack or photo.labels.cardholder == "holder-0"
    ]
    results = check_shortcuts(photos, ["a"] * len(photos))
    assert {result.eer.value for result in results.values()} == {0.5}
