"""Tests how a store is opened and read."""

import numpy as np
import pytest

from patchid_client.feature_store import reader
from patchid_client.feature_store.reader import Store
from patchid_common.errors import PatchIDError
from stores import create_gaussian_store


@pytest.fixture
def store(tmp_path):
    return create_gaussian_store(tmp_path / "store", cardholder_count=12)


@pytest.mark.parametrize("path", ["store", "~/store"])
def test_store_accepts_string_path(store, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    reopened_store = Store(path)
    assert reopened_store.directory.resolve() == store.directory.resolve()
    assert reopened_store.photos == store.photos


@pytest.mark.parametrize("path", ["absent", "~no-such-user/store"])
def test_store_rejects_missing_directory(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PatchIDError) as raised:
        Store(path)
    assert raised.value.code == "store-not-found"


def test_streamed_features_equal_cached_features(store, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CACHED_STORE_BYTES", 0)
    streaming_store = Store(store.directory)
    assert store.is_cached
    assert not streaming_store.is_cached
    assert len(store.photos) > reader.READ_BATCH_SIZE
    np.testing.assert_array_equal(streaming_store.to_arrays().features, store.to_arrays().features)
