"""Reader for the region annotations that `patchid specimens` writes."""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from patchid_common.arrays import FloatArray

type Regions = list[tuple[str, FloatArray]]
"""The category and the corners of each region in a photo."""


def read_regions(path: Path) -> dict[str, Regions]:
    """Read a CSV file with the columns `photo`, `kind` and `corners`, and group it by photo.

    The categories in `kind` are card, text, portrait, ghost and signature.
    """
    regions_by_photo = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            corners = np.array(row["corners"].split(), dtype=np.float64).reshape(-1, 2)
            regions_by_photo[row["photo"]].append((row["kind"], corners))
    return dict(regions_by_photo)
