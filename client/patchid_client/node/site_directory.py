"""A site's state on disk: its keys, policy, federation file, ledger, store and models."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from patchid_client.feature_store.erasure import ErasureResult, erase_cardholders
from patchid_client.feature_store.reader import is_emptied_store, open_store
from patchid_client.node import cohorts
from patchid_client.node.audit_log import AuditLog
from patchid_client.node.ledger import Spending, create_ledger, open_ledger
from patchid_client.node.policy import POLICY_FILE, Policy
from patchid_client.node.runs import RunRegistry
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.labels import normalize_cardholder_id
from patchid_common.config.splits import TEST, VALIDATION
from patchid_common.errors import PatchIDError
from patchid_common.io.files import create_private_directory, write_atomically
from patchid_common.io.web import get_expiry_warning
from patchid_common.privacy.accounting import compute_epsilon, compute_mu_squared
from patchid_common.protocol.federation_file import FEDERATION_FILE, FederationFile
from patchid_common.protocol.roster import LOGIN_KEY_CURVE, PublicKeys

PUBLIC_KEY_FILE, LEDGER_FILE = "public-key.txt", "ledger.sqlite"
_KEY_FILES = "login-key.pem", "masking-key.pem"


@dataclass(frozen=True)
class PrivateKeys:
    """Generated at the site, and never sent."""

    login: ec.EllipticCurvePrivateKey
    agreement: X25519PrivateKey

    @classmethod
    def create(cls, directory: Path) -> Self:
        keys = cls(ec.generate_private_key(LOGIN_KEY_CURVE), X25519PrivateKey.generate())
        for name, key in ((_KEY_FILES[0], keys.login), (_KEY_FILES[1], keys.agreement)):
            pem = key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
            write_atomically(directory / name, pem)
        return keys

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            match [
                serialization.load_pem_private_key((directory / name).read_bytes(), None)
                for name in _KEY_FILES
            ]:
                case [ec.EllipticCurvePrivateKey() as login, X25519PrivateKey() as agreement]:
                    return cls(login, agreement)
        except ValueError, TypeError:
            pass
        raise PatchIDError(
            f"The private keys in {directory} are corrupt. Restore them, or create a new site.",
            code="keys-corrupt",
        )

    @property
    def public(self) -> PublicKeys:
        return PublicKeys(self.login.public_key(), self.agreement.public_key())


class SiteDirectory:
    """Caches what it reads. Create one per request, so that edits take effect immediately."""

    def __init__(self, path: Path) -> None:
        if not (path / POLICY_FILE).is_file():
            raise PatchIDError(
                f"{path} is not a site directory. Create one with `patchid client init`.",
                code="not-a-site-directory",
            )
        self.path, self.runs = path, RunRegistry(path)
        self.halt_file, self.ledger_path = path / "halted.txt", path / LEDGER_FILE
        self.audit_log = AuditLog(path / "sent.log")

    @classmethod
    def create(cls, path: Path, name: str, federation: FederationFile, policy: Policy) -> Self:
        """The policy is written last, so its presence shows that the directory is complete."""
        create_private_directory(path)
        keys = PrivateKeys.create(path)
        create_ledger(path / LEDGER_FILE)
        # A roster applies only after the site has accepted it.
        federation.model_copy(update={"roster": {}}).save(path / FEDERATION_FILE)
        write_atomically(path / PUBLIC_KEY_FILE, f"{keys.public.encoded} {name}\n".encode())
        policy.save(path / POLICY_FILE)
        return cls(path)

    @cached_property
    def policy(self) -> Policy:
        return Policy.load(self.path / POLICY_FILE)

    @cached_property
    def federation(self) -> FederationFile:
        return FederationFile.load(self.path / FEDERATION_FILE)

    @cached_property
    def keys(self) -> PrivateKeys:
        return PrivateKeys.load(self.path)

    @property
    def name(self) -> str:
        names = {key: name for name, key in self.federation.roster.items()}
        return names.get(self.keys.public.encoded, self.path.resolve().name)

    @property
    def store_directory(self) -> Path:
        return self.path / self.policy.store.expanduser()

    @cached_property
    def dataset(self) -> FeatureDataset:
        return FeatureDataset.from_store(open_store(self.store_directory))

    def record_models(self) -> None:
        """Add every delivered or personalized model to the store's model log."""
        self.runs.record_models(self.store_directory)

    def erase_cardholders(self, cardholders: Collection[str]) -> ErasureResult:
        """Erase from the store and the ledger. A training in progress must then restart."""
        with self.runs.lock, open_ledger(self.ledger_path, wipe_on_exit=True) as ledger:
            # A model is delivered in a ledger transaction, so none can arrive after this call.
            self.record_models()
            result = erase_cardholders(self.store_directory, cardholders)
            ledger.delete_replies()
            ledger.delete_evaluation_counts(
                self.hash_cardholder(normalize_cardholder_id(cardholder), split)
                for cardholder in cardholders
                for split in (VALIDATION, TEST)
            )
        return result

    def hash_cardholder(self, cardholder: str, split: int) -> bytes:
        message = f"{split} {cardholder}".encode(errors="surrogateescape")
        return hmac.digest(self._hashing_secret, message, "sha256")[:16]

    def identify_photos(self, dataset: FeatureDataset) -> dict[bytes, cohorts.Candidate]:
        return cohorts.identify_photos(dataset, self.federation, self._hashing_secret)

    def get_withholding_note(self) -> str:
        """Describe the photos that the next training without noise would omit, if any."""
        candidates = self.identify_photos(self.dataset)
        with open_ledger(self.ledger_path) as ledger:
            members = ledger.read_cohorts()
        members |= cohorts.update_cohorts(members, candidates, limits := self.policy.cohort_limits)
        count = len(candidates) - sum(member.is_active for member in members.values())
        if not count:
            return ""
        return (
            f"Withheld: {count} of {len(candidates)} photos, so that no sum isolates a cardholder. "
            f"A species needs {limits.group_size} training cardholders, new photos wait for at "
            f"least {limits.cohort_size}, and an erasure or relabelling withholds as many."
        )

    @cached_property
    def _hashing_secret(self) -> bytes:
        """The key of the hashes that identify photos and cardholders in the ledger."""
        return hmac.digest(self.keys.agreement.private_bytes_raw(), b"patchid ledger 1", "sha256")

    def read_spending(self) -> Spending:
        with open_ledger(self.ledger_path) as ledger:
            return ledger.read_spending()

    def get_expiry_warning(self) -> str:
        remedy = "The coordinator must renew it, and this site must accept the new one."
        return get_expiry_warning(self.federation.authority.encode(), remedy)

    def get_size_warning(self) -> str:
        """Return an empty string if the store has at least `min_cardholders`."""
        count = 0 if is_emptied_store(self.store_directory) else len(self.dataset.cardholders)
        if count >= self.policy.min_cardholders:
            return ""
        return (
            f"This site rejects every training: it has {count} cardholders "
            f"(min_cardholders={self.policy.min_cardholders}). Add cardholders, or lower the limit."
        )

    def get_budget_notes(self, spending: Spending) -> list[str]:
        """Describe what the policy's budget does not cover, if it has one."""
        budget, delta, notes = self.policy.budget, self.policy.delta, []
        if budget and spending.non_private_count:
            notes.append(
                f"This site has participated in {spending.non_private_count} training(s) without "
                "differential privacy. No epsilon holds for the cardholders in its store then."
            )
        if budget:
            site_count = max(len(self.federation.roster), 2)
            epsilon = compute_epsilon(site_count * compute_mu_squared(budget, delta), delta)
            notes.append(
                f"The budget of {budget:g} covers this site's replies only. A cardholder at "
                f"{site_count} sites that each spend the same has epsilon {epsilon:.3g}."
            )
        return notes
