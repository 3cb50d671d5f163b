"""Fixtures for tests that update a store without computing real features."""

import pytest

from fake_photos import FakePhotoStore, embed_entries
from patchid_client.preprocessing import prepare


@pytest.fixture
def fake_store(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_embed_entries", embed_entries)
    return FakePhotoStore(tmp_path)


@pytest.fixture
def interrupt_update(fake_store, monkeypatch):
    """Return a function like `fake_store.prepare` that is interrupted after its last photo."""

    def embed_and_interrupt(*arguments):
        yield from embed_entries(*arguments)
        raise KeyboardInterrupt

    def prepare_until_interrupt(*arguments, **keywords):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(prepare, "_embed_entries", embed_and_interrupt)
            fake_store.prepare(*arguments, **keywords)

    return prepare_until_interrupt
