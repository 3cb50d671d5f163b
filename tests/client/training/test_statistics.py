import numpy as np
import pytest

from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.statistics import compute_moments
from patchid_common.model.head import unpack_upper_triangle
from stores import create_gaussian_store, create_training_config


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    store = create_gaussian_store(tmp_path_factory.mktemp("statistics") / "store")
    return FeatureDataset.from_store(store)


def test_moments_keep_full_rank_when_server_inflates_photo_counts(dataset):
    config = create_training_config(dataset.store)
    config = config.model_copy(update={"photos": ((10**6, 10**6),) * 3})
    moments = unpack_upper_triangle(compute_moments(dataset, config).moments)
    assert config.sampling_stride > 1000
    assert np.linalg.matrix_rank(moments) == len(moments)
