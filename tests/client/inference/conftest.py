import numpy as np
import pytest

import patchid_client
from patchid_common.model.model_file import Model
from patchid_common.model.verdict import VerdictClassifier


@pytest.fixture(scope="session")
def bona_fide_path(specimen_directory):
    return specimen_directory / "real/00000-0.jpg"


@pytest.fixture(scope="session")
def attack_path(specimen_directory):
    return specimen_directory / "fake/screen/00000-3.jpg"


@pytest.fixture(scope="session")
def create_permissive_detector(detector):
    """A factory of detectors that score 0.5 at threshold 0.9, so only quality checks can reject."""

    def create_detector(**recipe_overrides):
        metadata = detector.model.description
        recipe = metadata.recipe.model_copy(update=recipe_overrides)
        zero_head = np.zeros_like(detector.model.head)
        model = Model(zero_head, metadata.model_copy(update={"recipe": recipe}))
        return patchid_client.Detector(VerdictClassifier(model, threshold=0.9))

    return create_detector
