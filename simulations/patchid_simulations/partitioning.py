"""Partitions the photos of a feature store across simulated sites.

A cardholder's photos stay together, except where a scheme separates them by species or by site.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.random import Generator

from patchid_client.feature_store.reader import StoredPhoto
from patchid_common.errors import PatchIDError

# A plain alias, because `Settings.add_arguments` reads the choices from the annotation.
PartitionScheme = Literal["iid", "dirichlet", "by-attack", "by-site"]
type Photos = Sequence[StoredPhoto]

DEFAULT_SITE_COUNT = 4
DEFAULT_ALPHA = 0.5


def get_default_site_count(photos: Photos, scheme: PartitionScheme) -> int:
    """Return the number of sites in the manifest for `by-site`, otherwise `DEFAULT_SITE_COUNT`."""
    if scheme == "by-site":
        return len({photo.labels.site for photo in photos})
    return DEFAULT_SITE_COUNT


def partition_photos(
    photos: Photos,
    scheme: PartitionScheme,
    site_count: int,
    seed: int,
    alpha: float = DEFAULT_ALPHA,
) -> dict[str, Photos]:
    """Assign each photo to exactly one site, and return the photos by site name.

    `alpha` is the concentration parameter of the `dirichlet` scheme.

    Raises:
        PatchIDError: If a site would be empty, or the scheme does not support `site_count`.
    """
    generator = np.random.default_rng(seed)
    match scheme:
        case "by-site":
            return _partition_by_site(photos, site_count)
        case "iid":
            partitions = _partition_iid(photos, site_count, generator)
        case "dirichlet":
            partitions = _partition_dirichlet(photos, site_count, generator, alpha)
        case "by-attack":
            partitions = _partition_by_attack(photos, site_count, generator)
    if not all(partitions):
        raise PatchIDError(
            f"Cannot partition {len(_group_by_cardholder(photos))} cardholders across "
            f"{site_count} sites without an empty site. Reduce --sites or add cardholders.",
            code="too-few-cardholders-for-sites",
        )
    return {f"site-{number}": partition for number, partition in enumerate(partitions, 1)}


def _group_photos(photos: Photos, key: Callable[[StoredPhoto], str]) -> dict[str, Photos]:
    groups = defaultdict(list)
    for photo in photos:
        groups[key(photo)].append(photo)
    return {name: groups[name] for name in sorted(groups)}


def _group_by_cardholder(photos: Photos) -> list[Photos]:
    return list(_group_photos(photos, lambda photo: photo.labels.cardholder).values())


def _group_by_species(photos: Photos) -> list[Photos]:
    """Group photos by species. The bona fide group, whose species is empty, sorts first."""
    return list(_group_photos(photos, lambda photo: photo.labels.species).values())


def _partition_iid(photos: Photos, site_count: int, generator: Generator) -> list[Photos]:
    """Shuffle the cardholders and assign them round-robin."""
    cardholder_groups = _group_by_cardholder(photos)
    order = generator.permutation(len(cardholder_groups))
    return [
        [photo for index in order[site_index::site_count] for photo in cardholder_groups[index]]
        for site_index in range(site_count)
    ]


def _partition_dirichlet(
    photos: Photos, site_count: int, generator: Generator, alpha: float
) -> list[Photos]:
    """Sample site probabilities per species, which skews both the labels and the site sizes."""
    species_groups = _group_by_species(photos)
    probabilities = generator.dirichlet([alpha] * site_count, len(species_groups))
    groups = [
        (cardholder_photos, probabilities[species_index])
        for species_index, species_photos in enumerate(species_groups)
        for cardholder_photos in _group_by_cardholder(species_photos)
    ]
    partitions: list[list[StoredPhoto]] = [[] for _ in range(site_count)]
    for position, group_index in enumerate(generator.permutation(len(groups)).tolist()):
        group, site_probabilities = groups[group_index]
        # Each site receives one group before sampling starts, so that none is empty.
        if position < site_count:
            partitions[position] += group
        else:
            partitions[generator.choice(site_count, p=site_probabilities)] += group
    return list(partitions)


def _partition_by_attack(photos: Photos, site_count: int, generator: Generator) -> list[Photos]:
    """Assign each site a single class, and a single species if `site_count` allows it."""
    if site_count < 2:
        raise PatchIDError(
            f"--partition by-attack requires one site per class, but --sites is {site_count}. "
            "Use at least 2.",
            code="invalid-site-count",
        )
    groups = _group_by_species(photos)
    if site_count < len(groups):
        bona_fide, *attack_groups = groups
        attack_site_count = site_count - 1
        attack_partitions = (
            [photo for group in attack_groups[index::attack_site_count] for photo in group]
            for index in range(attack_site_count)
        )
        return [bona_fide, *attack_partitions]
    cardholder_counts = np.array([len(_group_by_cardholder(group)) for group in groups])
    sites_per_group = np.ones(len(groups), dtype=int)
    for _ in range(site_count - len(groups)):
        sites_per_group[np.argmax(cardholder_counts / sites_per_group)] += 1
    return [
        partition
        for group, group_site_count in zip(groups, sites_per_group, strict=True)
        for partition in _partition_iid(group, group_site_count, generator)
    ]


def _partition_by_site(photos: Photos, site_count: int) -> dict[str, Photos]:
    partitions = _group_photos(photos, lambda photo: photo.labels.site)
    if "" in partitions:
        raise PatchIDError(
            f"--partition by-site requires a site for every photo, but {len(partitions[''])} have "
            "none. Complete the manifest's site column and rerun `patchid prepare`, or choose "
            "another partition.",
            code="missing-site-label",
        )
    if len(partitions) != site_count:
        raise PatchIDError(
            f"The manifest lists {len(partitions)} sites, but {site_count} were requested. With "
            f"--partition by-site, simulate exactly {len(partitions)}.",
            code="invalid-site-count",
        )
    return partitions
