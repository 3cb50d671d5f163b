"""The requests that a site has handled and their privacy cost, in one SQLite file.

A reply, its cost and the client state are committed in one transaction before the reply is sent.
So a crash can cause neither a second reply to one request nor an uncharged reply.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load

from patchid_client.feature_store.secure_deletion import (
    check_integrity,
    enable_secure_deletion,
    wipe_deleted_data,
)
from patchid_client.node.cohorts import Group, Member
from patchid_client.training.state import ClientState
from patchid_common.arrays import FloatArray
from patchid_common.errors import PatchIDError, RequestRejectedError
from patchid_common.protocol.messages import SerializedRequest, serialize_arrays
from patchid_common.protocol.requests import RequestType

_MIGRATIONS = (
    (
        "CREATE TABLE trainings (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, "
        "private INTEGER NOT NULL, terms TEXT NOT NULL)",
        "CREATE TABLE answers (training INTEGER NOT NULL, round INTEGER NOT NULL, "
        "question BLOB NOT NULL, split INTEGER NOT NULL, cost REAL NOT NULL, "
        "PRIMARY KEY (training, round))",
        "CREATE TABLE replies (round INTEGER PRIMARY KEY, reply BLOB NOT NULL)",
        "CREATE TABLE memory (arrays BLOB NOT NULL)",
    ),
    (
        "ALTER TABLE trainings ADD COLUMN started REAL NOT NULL DEFAULT 0",
        "ALTER TABLE answers ADD COLUMN request TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE trainings ADD COLUMN edition INTEGER NOT NULL DEFAULT 0",
    ),
    (
        # `replies` and `client_state` hold the latest training only. One of an earlier protocol
        # cannot resume.
        "DELETE FROM replies",
        "DROP TABLE memory",
        "CREATE TABLE client_state (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
        # Photos and cardholders are identified by keyed hashes.
        "CREATE TABLE cohorts (photo BLOB PRIMARY KEY, split INTEGER, label TEXT, "
        "has_augmentations INTEGER, cohort INTEGER, cardholder_index INTEGER, "
        "version BLOB, is_active INTEGER) WITHOUT ROWID",
        "CREATE TABLE evaluations (number INTEGER PRIMARY KEY, split INTEGER, model BLOB)",
        "CREATE TABLE first_evaluations (cardholder BLOB PRIMARY KEY, split INTEGER, "
        "number INTEGER) WITHOUT ROWID",
    ),
)
"""Entry i holds the statements that migrate from format version i to i + 1."""
FORMAT_VERSION = len(_MIGRATIONS)
_DAY_SECONDS = 24 * 3600
_SCALARS_ROW = "scalars"


@dataclass(frozen=True)
class Spending:
    earlier_mu_squared: float
    """The privacy cost of all trainings but the latest."""
    latest_mu_squared: float
    training_count: int
    non_private_count: int


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute, self._execute_many = database.execute, database.executemany
        self._loaded_arrays: dict[str, FloatArray] = {}

    @property
    def training_number(self) -> int:
        """The number of the latest training, counted from 1."""
        return int(self._execute("SELECT max(number) FROM trainings").fetchone()[0] or 0)

    def get_store_revision(self, training_id: str) -> int | None:
        """Return the store's revision at the start of that training, or None if it is new."""
        rows = self._execute("SELECT edition FROM trainings WHERE id = ?", [training_id])
        return next((int(revision) for (revision,) in rows), None)

    def delete_replies(self) -> None:
        """Delete the saved replies and state, which may include an erased cardholder's data."""
        self._execute("DELETE FROM replies")
        self._execute("DELETE FROM client_state")

    def begin_round(
        self, request: SerializedRequest, invariants_digest: str, store_revision: int
    ) -> bytes | None:
        """Check the request's position in its training. Return the saved reply of a repeated one.

        Args:
            request: The request as it was received.
            invariants_digest: A hash of everything that must not change during a training.
            store_revision: Recorded if the request starts a training.
        """
        header = request.header
        rows = self._execute(
            "SELECT number, terms FROM trainings WHERE id = ?", [header.training_id]
        )
        number, expected_digest = rows.fetchone() or (None, invariants_digest)
        if number is None:
            is_private = bool(header.config.privacy)
            row = header.training_id, is_private, invariants_digest, time.time(), store_revision
            cursor = self._execute("INSERT INTO trainings VALUES (NULL, ?, ?, ?, ?, ?)", row)
            number = cursor.lastrowid
            self.delete_replies()
        if number != self.training_number:
            raise _create_restart_error("has since joined another training", "training-superseded")
        digests = dict(
            self._execute("SELECT round, question FROM answers WHERE training = ?", [number])
        )
        store_changed_error = _create_restart_error(
            "has a store or training config that changed during the training", "training-changed"
        )
        if digests and not self._execute("SELECT 1 FROM replies").fetchone():
            raise store_changed_error
        if digests.get(header.round) == request.digest:
            rows = self._execute("SELECT reply FROM replies WHERE round = ?", [header.round])
            return bytes(rows.fetchone()[0])
        if header.round in digests:
            raise _create_restart_error("handled another request in this round", "round-conflict")
        if header.round != len(digests) + 1:
            raise _create_restart_error("has no record of the preceding rounds", "round-missing")
        if invariants_digest != expected_digest:
            raise store_changed_error
        return None

    def list_request_types(self) -> list[RequestType]:
        """List the requests of the latest training, in order."""
        query = "SELECT request FROM answers WHERE training = ? ORDER BY round"
        return [RequestType(value) for (value,) in self._execute(query, [self.training_number])]

    def count_recent_trainings(self, min_round: int) -> int:
        """Count the earlier trainings of the last 24 hours that reached `min_round`."""
        query = (
            "SELECT count(*) FROM trainings JOIN answers ON training = number "
            "WHERE round = ? AND started > ? AND number < ?"
        )
        parameters = min_round, time.time() - _DAY_SECONDS, self.training_number
        return int(self._execute(query, parameters).fetchone()[0])

    def load_client_state(self) -> ClientState:
        rows = dict(self._execute("SELECT name, value FROM client_state"))
        scalars_json = rows.pop(_SCALARS_ROW, "{}")
        self._loaded_arrays = {name: load(value)[name] for name, value in rows.items()}
        return ClientState.deserialize(scalars_json, self._loaded_arrays)

    def charge_request(self, request: SerializedRequest) -> None:
        header = request.header
        mu_squared = header.noise_multiplier**-2 if header.noise_multiplier else 0
        row = self.training_number, header.round, request.digest, header.request_class.split
        self._execute(
            "INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", (*row, mu_squared, header.request_type)
        )

    def save_reply(self, request: SerializedRequest, reply: bytes, state: ClientState) -> None:
        """Save the reply and the state. An unchanged array is not written again."""
        self._execute("INSERT INTO replies VALUES (?, ?)", (request.header.round, reply))
        scalars_json, arrays = state.serialize()
        query = "REPLACE INTO client_state VALUES (?, ?)"
        self._execute(query, (_SCALARS_ROW, scalars_json))
        for name, values in arrays.items():
            if values is not self._loaded_arrays.get(name):
                self._execute(query, (name, serialize_arrays({name: values})))

    def read_cohorts(self) -> dict[bytes, Member]:
        return {
            photo_id: Member(Group(split, label, bool(has_augmentations)), *fields)
            for photo_id, split, label, has_augmentations, *fields in self._execute(
                "SELECT * FROM cohorts"
            )
        }

    def save_cohorts(self, changes: Mapping[bytes, Member]) -> None:
        rows = ((photo_id, *member.group, *member[1:]) for photo_id, member in changes.items())
        self._execute_many("REPLACE INTO cohorts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def charge_evaluation(
        self, split: int, models: Iterable[bytes], cardholders: Iterable[bytes]
    ) -> None:
        """Record that `models` score `cardholders`, who are in `split`."""
        last_number = self._execute("SELECT max(number) FROM evaluations").fetchone()[0] or 0
        self._execute_many(
            "INSERT OR IGNORE INTO first_evaluations VALUES (?, ?, ?)",
            ((cardholder, split, last_number + 1) for cardholder in cardholders),
        )
        rows = ((split, model) for model in models)
        self._execute_many("INSERT INTO evaluations VALUES (NULL, ?, ?)", rows)

    def find_evaluated_cardholders(self, split: int, model_count: int) -> set[bytes]:
        """Find those with more than `model_count` different models since their first evaluation."""
        query = (
            "SELECT cardholder FROM first_evaluations WHERE split = ?1 AND number <= ("
            "SELECT max(number) AS last_use FROM evaluations WHERE split = ?1 GROUP BY model "
            "ORDER BY last_use DESC LIMIT 1 OFFSET ?2)"
        )
        return {cardholder for (cardholder,) in self._execute(query, (split, model_count))}

    def delete_evaluation_counts(self, cardholders: Iterable[bytes]) -> None:
        self._execute_many("DELETE FROM first_evaluations WHERE cardholder = ?", zip(cardholders))

    def read_spending(self) -> Spending:
        """A training costs the maximum over its disjoint splits, and trainings add up."""
        costs = dict(
            self._execute(
                "SELECT training, max(cost) FROM (SELECT training, sum(cost) AS cost FROM answers "
                "GROUP BY training, split) GROUP BY training"
            )
        )
        non_private = self._execute("SELECT count(*) FROM trainings WHERE NOT private").fetchone()
        latest = costs.pop(self.training_number, 0.0)
        return Spending(sum(costs.values()), latest, self.training_number, non_private[0])


def create_ledger(path: Path) -> None:
    path.touch(mode=0o600, exist_ok=False)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("BEGIN")
        _migrate_schema(database, 0)


@contextmanager
def open_ledger(path: Path, *, wipe_on_exit: bool = False) -> Iterator[Ledger]:
    """Open one transaction. A missing or empty ledger is an error: a new one resets the budget.

    The journal persists between transactions, so that `wipe_on_exit` can overwrite all that it has
    ever contained. The ledger requires a local file system, on which SQLite's locks are reliable.
    """
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=600, uri=True)) as database, database:
            enable_secure_deletion(database)
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("BEGIN IMMEDIATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise PatchIDError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade PatchID.",
                    code="format-too-new",
                )
            if not version:
                raise sqlite3.DatabaseError("it has no schema")
            _migrate_schema(database, version)
            yield Ledger(database)
            if wipe_on_exit:
                database.commit()
                check_integrity(database)
                wipe_deleted_data(database, path)
    except sqlite3.DatabaseError as error:
        raise PatchIDError(
            f"Cannot use the ledger {path}: {error}. Check its permissions and the free disk "
            "space. If it is lost, create a new site with new keys, and deduct the spent budget.",
            code="ledger-unusable",
        ) from None


def _migrate_schema(database: sqlite3.Connection, version: int) -> None:
    for new_version, statements in enumerate(_MIGRATIONS[version:], version + 1):
        for statement in (*statements, f"PRAGMA user_version = {new_version}"):
            database.execute(statement)


def _create_restart_error(predicate: str, code: str) -> RequestRejectedError:
    return RequestRejectedError(f"The site {predicate}. Train again with --restart.", code=code)
