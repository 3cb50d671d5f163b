import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchid_client.datasets.entries import Labels
from patchid_client.feature_store.reader import StoredPhoto
from patchid_common.errors import PatchIDError
from patchid_simulations.partitioning import partition_photos

PHOTOS = [
    StoredPhoto(f"{index}{species}", Labels(species, str(index), "ab"[index % 2]), 1, None)
    for index in range(20)
    for species in ("", "screen", ("grey", "glossy")[index % 2])
]


def count_distinct_labels(photos, attribute):
    return len({getattr(photo.labels, attribute) for photo in photos})


@given(st.sampled_from(["iid", "dirichlet", "by-attack"]), st.integers(2, 20), st.integers(0, 99))
def test_partition_assigns_each_photo_once_without_empty_sites(scheme, site_count, seed):
    partitions = list(partition_photos(PHOTOS, scheme, site_count, seed).values())
    assert len(partitions) == site_count
    assert all(partitions)
    assigned_keys = [photo.key for photos in partitions for photo in photos]
    assert sorted(assigned_keys) == sorted(photo.key for photo in PHOTOS)
    if scheme == "by-attack":
        for photos in partitions:
            assert count_distinct_labels(photos, "is_attack") == 1
            assert site_count < 4 or count_distinct_labels(photos, "species") == 1
    elif scheme == "iid":
        assert sum(count_distinct_labels(photos, "cardholder") for photos in partitions) == 20


def test_dirichlet_partition_skews_labels_and_sizes():
    partitions = partition_photos(PHOTOS, "dirichlet", 4, 0).values()
    attack_fractions = [
        sum(photo.labels.is_attack for photo in photos) / len(photos) for photos in partitions
    ]
    assert max(attack_fractions) - min(attack_fractions) > 0.3
    assert max(map(len, partitions)) > 1.5 * min(map(len, partitions))


def test_by_site_partition_follows_manifest():
    partitions = partition_photos(PHOTOS, "by-site", 2, 0)
    site_labels = {
        name: {photo.labels.site for photo in photos} for name, photos in partitions.items()
    }
    assert site_labels == {"a": {"a"}, "b": {"b"}}


@pytest.mark.parametrize(
    ("scheme", "site_count", "expected_code"),
    [
        ("iid", 21, "too-few-cardholders-for-sites"),
        ("by-attack", 1, "invalid-site-count"),
        ("by-site", 3, "invalid-site-count"),
    ],
)
def test_partition_rejects_infeasible_site_count(scheme, site_count, expected_code):
    with pytest.raises(PatchIDError) as raised:
        partition_photos(PHOTOS, scheme, site_count, 0)
    assert raised.value.code == expected_code
