"""Runs random sequences of store operations and faults against a reference model of the store."""

import shutil
import sqlite3
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fake_photos import FakePhotoStore, embed_entries, get_feature_marker
from patchid_client.feature_store import history
from patchid_client.feature_store.erasure import erase_cardholders, register_model
from patchid_client.feature_store.history import Usage
from patchid_client.feature_store.reader import Store
from patchid_client.preprocessing import prepare
from patchid_common.config.splits import SplitRule
from patchid_common.errors import PatchIDError

FAULTS = st.one_of(
    st.none(),
    st.tuples(st.just("crash"), st.integers(1, 60)),
    st.tuples(st.just("disk-full"), st.integers(0, 3)),
)
"""A crash precedes the Nth write statement. A full disk has room for N more pages."""
USAGE_BY_SPLIT = Usage.TRAINED, Usage.VALIDATED, Usage.TESTED
PERMANENT_PHOTOS = {"permanent": "permanent"}
CONNECT = sqlite3.connect


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = FakePhotoStore(Path(tempfile.mkdtemp()))
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(prepare, "_embed_entries", embed_entries)
        self.patch.setattr(history, "SCRYPT_COST", 2)
        self.patch.setattr("os.fsync", lambda _: None)
        self.patch.setattr(sqlite3, "connect", self.connect)
        self.fault_type = self.fault_countdown = self.crashed_files = None
        self.numbers = count()
        self.indexed = dict(PERMANENT_PHOTOS)
        """The expected index, as the cardholder of each photo."""
        self.interrupted, self.erased, self.rejected = {}, {}, {}
        self.model_usages = {}
        """For each model, its usage of each photo."""
        self.store.prepare(self.indexed)

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.store.directory)

    def connect(self, *arguments, **keywords):
        database = CONNECT(*arguments, **keywords)
        # A small cache makes SQLite write uncommitted pages, as for a large transaction.
        database.executescript("PRAGMA cache_size = 1; PRAGMA synchronous = OFF")
        if self.fault_type == "disk-full":
            (page_count,) = database.execute("PRAGMA page_count").fetchone()
            database.execute(f"PRAGMA max_page_count = {page_count + self.fault_countdown}")
        database.set_trace_callback(self.capture_crash)
        return database

    def capture_crash(self, statement):
        if self.fault_type == "crash" and not statement.startswith(("SELECT", "PRAGMA", "--")):
            self.fault_countdown -= 1
            if not self.fault_countdown:
                self.crashed_files = {path: path.read_bytes() for path in self.store.path.iterdir()}

    def run_with_fault(self, fault, operation, *expected_codes):
        """Return whether the operation finished. A crash restores the files of that instant."""
        (self.fault_type, self.fault_countdown), is_finished = fault or (None, None), True
        try:
            operation()
        except PatchIDError as error:
            is_finished = error.code in expected_codes
            assert is_finished or (self.fault_type, error.code) == ("disk-full", "store-unusable")
        for path, content in (self.crashed_files or {}).items():
            path.write_bytes(content)
            is_finished = False
        self.fault_type = self.crashed_files = None
        return is_finished

    def read_index(self):
        records = Store(self.store.path).list_records()
        return {Path(record.name).stem: record.labels.cardholder for record, _ in records}

    def update_index(self, expected_index, fault, operation):
        """Run an operation, which must take effect completely or, after a fault, not at all."""
        if self.run_with_fault(fault, operation) or self.read_index() == expected_index:
            self.indexed = expected_index
        return self.indexed is expected_index

    def create_id(self):
        return f"holder-{next(self.numbers)}-id"

    def create_photos(self, cardholder, photo_count):
        return {f"photo-{next(self.numbers)}-px": cardholder for _ in range(photo_count)}

    def draw_photos(self, data, photos):
        """Draw a cardholder of `photos`, and return the id and that cardholder's photos."""
        cardholder = data.draw(st.sampled_from(sorted(set(photos.values()) - {"permanent"})))
        return cardholder, {name: owner for name, owner in photos.items() if owner == cardholder}

    @rule(photo_count=st.integers(1, 8), fault=FAULTS)
    def add_batch(self, photo_count, fault):
        batch = self.create_photos(self.create_id(), photo_count)
        if not self.update_index(
            self.indexed | batch, fault, lambda: self.store.prepare(batch, "add")
        ):
            self.interrupted |= batch

    @rule(photo_count=st.integers(1, 4), is_reencoded=st.booleans(), fault=FAULTS)
    def add_conflicting_batch(self, photo_count, is_reencoded, fault):
        photos = self.create_photos(cardholder := self.create_id(), photo_count)
        batch = photos | {"permanent|png" if is_reencoded else "permanent": cardholder}
        is_finished = self.run_with_fault(
            fault, lambda: self.store.prepare(batch, "add"), "conflicting-labels"
        )
        if self.read_index() == self.indexed | photos:
            # The duplicate was erased with an interrupted batch, so it is skipped without conflict.
            assert self.interrupted.keys() & self.rejected.keys()
            self.indexed |= photos
        elif is_finished:
            self.rejected |= photos
        else:
            self.interrupted |= photos

    @precondition(lambda self: set(self.indexed.values()) != {"permanent"})
    @rule(data=st.data(), fault=FAULTS)
    def relabel_photos(self, data, fault):
        _, photos = self.draw_photos(data, self.indexed)
        new_id = data.draw(st.sampled_from([self.create_id(), *sorted(set(self.indexed.values()))]))
        index = self.indexed | dict.fromkeys(list(photos)[: data.draw(st.integers(1, 8))], new_id)
        self.update_index(index, fault, lambda: self.store.prepare(index))

    @rule(seed=st.integers(0, 3))
    def register_trained_model(self, seed):
        model_id, split_rule = f"m-{next(self.numbers)}", SplitRule(seed=seed)
        register_model(Store(self.store.path), model_id, self.store.directory, split_rule)
        self.model_usages[model_id] = {
            name: USAGE_BY_SPLIT[split_rule.assign_splits([cardholder], [""])[0]]
            for name, cardholder in self.indexed.items()
        }

    @precondition(lambda self: set(self.indexed.values()) != {"permanent"})
    @rule(data=st.data(), fault=FAULTS)
    def erase_indexed_cardholder(self, data, fault):
        cardholder, photos = self.draw_photos(data, self.indexed)
        results = []

        def erase_cardholder():
            results.append(erase_cardholders(self.store.path, [cardholder]))

        if not self.run_with_fault(fault, erase_cardholder):
            erase_cardholder()
        assert {record.model: usage for record, usage in results[-1].affected_models} == {
            model_id: min(usages[name] for name in usages.keys() & photos)
            for model_id, usages in self.model_usages.items()
            if usages.keys() & photos
        }
        self.indexed = {name: owner for name, owner in self.indexed.items() if name not in photos}
        self.erased |= photos

    @precondition(lambda self: self.interrupted)
    @rule(data=st.data())
    def erase_interrupted_batch(self, data):
        """Erasure may raise `unknown-cardholder` only if the store has none of their data."""
        cardholder, photos = self.draw_photos(data, self.interrupted)
        self.run_with_fault(
            None, lambda: erase_cardholders(self.store.path, [cardholder]), "unknown-cardholder"
        )
        self.rejected |= photos

    @precondition(lambda self: self.erased)
    @rule(data=st.data(), is_readmitted=st.booleans())
    def add_erased_cardholder(self, data, is_readmitted):
        cardholder, photos = self.draw_photos(data, self.erased)
        readmit = [cardholder] if is_readmitted else []
        result = self.store.prepare(PERMANENT_PHOTOS | photos, "add", readmit=readmit)
        assert len(result.skipped) == (0 if is_readmitted else len(photos))
        if is_readmitted:
            self.indexed |= photos
            self.erased = {name: owner for name, owner in self.erased.items() if name not in photos}

    @invariant()
    def check_files(self):
        content = self.store.read_bytes()
        for name, cardholder in (self.erased | self.rejected).items():
            assert cardholder.encode() not in content
            assert name.encode() not in content
            assert get_feature_marker(name) not in content

    @invariant()
    def check_remaining_photos(self):
        assert self.read_index() == self.indexed
        store = Store(self.store.path)
        markers = {features.tobytes()[:16] for features in store.read_features(store.photos)}
        assert markers == set(map(get_feature_marker, self.indexed))


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(
    max_examples=15,
    stateful_step_count=25,
    phases=[Phase.generate],  # Shrinking a failure takes minutes.
)
