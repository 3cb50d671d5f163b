"""Handles a request at a deployed site, under its policy, its accepted roster and its ledger."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from patchid_client.feature_store.reader import Store, clear_store_cache, open_store
from patchid_client.node.disclosure import select_disclosed_photos
from patchid_client.node.ledger import Ledger, Spending, open_ledger
from patchid_client.node.site_directory import SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.dispatch import handle_request, parse_request
from patchid_common.errors import DataDependentError, PatchIDError, RequestRejectedError
from patchid_common.io.console import logger
from patchid_common.io.files import write_atomically
from patchid_common.privacy import accounting
from patchid_common.privacy.secure_aggregation import PairwiseMasker
from patchid_common.protocol.messages import RequestHeader, SerializedRequest
from patchid_common.protocol.requests import ModelRequest
from patchid_common.protocol.roster import PublicKeys
from patchid_common.protocol.schedule import ADAPTIVE_STEPS, MAX_ROUNDS

_ACCEPT_REMEDY = "The site must accept the current federation file with `patchid client accept`."
_HALT_NOTICE = """This site rejects all requests, because it failed to compute a reply:

    {error}

Either its store is corrupt, or the server sent a request that PatchID's server never sends. Each
such failure leaks information about this site. Delete this file once you know the cause.
"""


class RequestHandler:
    def __init__(self, site: SiteDirectory) -> None:
        self._site = site

    def handle(self, request: SerializedRequest) -> bytes:
        """Return the reply's payload, after it is committed to the ledger and the audit log."""
        site, header, reply = self._site, request.header, None
        self._enforce_policy(header)
        masker = self._create_masker(header)
        with open_ledger(site.ledger_path) as ledger:
            # Photos that are added during a training are used from the next one on.
            revision = ledger.get_store_revision(header.training_id)
            store = open_store(site.store_directory)
            revision = store.revision if revision is None else revision
            dataset = _load_dataset(store, revision)
            if len(dataset.cardholders) < site.policy.min_cardholders:
                raise RequestRejectedError(
                    "The site has fewer cardholders than its policy requires "
                    f"(min_cardholders={site.policy.min_cardholders}).",
                    code="too-few-cardholders",
                )
            payload = ledger.begin_round(request, _hash_invariants(header, dataset), revision)
            if payload is None:
                ledger.charge_request(request)
                self._enforce_schedule(header, ledger)
                if header.config.privacy:
                    self._enforce_budget(header.config.privacy, ledger.read_spending())
                state = ledger.load_client_state()
                # Every check precedes the computation, so a rejection cannot depend on its result.
                parsed = parse_request(request, state)
                is_delivery = isinstance(parsed, ModelRequest) and parsed.is_delivery
                if is_delivery:
                    self._validate_delivery(header, ledger)
                if not header.config.privacy:
                    dataset = select_disclosed_photos(site, ledger, dataset, header, parsed)
                with self._halt_on_failure():
                    reply, payload = handle_request(dataset, request, state, masker)
                ledger.save_reply(request, payload, state)
                if isinstance(parsed, ModelRequest) and is_delivery:
                    model = parsed.get_model(header.config)
                    site.runs.save_run(ledger.training_number, revision, header.config, model)
            training_number = ledger.training_number
        site.audit_log.record_reply(training_number, header, payload, reply)
        return payload

    @contextmanager
    def _halt_on_failure(self) -> Iterator[None]:
        """Halt after a failure that depends on the data, which the server sees despite masking.

        With unlimited retries, the server could find this site's values by bisection.
        """
        try:
            yield
        except Exception as error:
            # Any other PatchIDError concerns the request or the store's file, not its content.
            if isinstance(error, DataDependentError) or not isinstance(error, PatchIDError):
                notice = _HALT_NOTICE.format(error=error).encode(errors="replace")
                write_atomically(self._site.halt_file, notice)
                logger.error(f"This site has halted. See {self._site.halt_file}")
            raise

    def _enforce_policy(self, header: RequestHeader) -> None:
        policy, federation = self._site.policy, self._site.federation
        if self._site.halt_file.exists():
            raise RequestRejectedError(
                "The site halted after a failed reply. Its operator must delete halted.txt.",
                code="site-halted",
            )
        if not header.roster_fingerprint and not policy.allow_unmasked:
            raise RequestRejectedError(
                "The site's policy requires secure aggregation (allow_unmasked=false).",
                code="secure-aggregation-required",
            )
        if policy.budget and not header.config.privacy:
            raise RequestRejectedError(
                "The site's policy requires differential privacy. Train with --epsilon.",
                code="privacy-required",
            )
        if header.schedule.step in ADAPTIVE_STEPS and not policy.allow_adaptive:
            raise RequestRejectedError(
                "The site's policy does not allow adaptive strategies (allow_adaptive=false). "
                "Train with the default strategy or with --epsilon.",
                code="adaptive-not-allowed",
            )
        # Sums under other splits or species would differ by a few cardholders.
        if header.config.split != federation.split:
            raise RequestRejectedError(
                f"The split is not accepted. {_ACCEPT_REMEDY}", code="split-not-accepted"
            )
        if header.config.species != federation.species:
            raise RequestRejectedError(
                f"The species are not accepted. {_ACCEPT_REMEDY}", code="species-not-accepted"
            )

    def _enforce_schedule(self, header: RequestHeader, ledger: Ledger) -> None:
        schedule = header.schedule
        is_in_order = schedule.is_valid_prefix(ledger.list_request_types())
        if schedule.rounds > MAX_ROUNDS[schedule.step] or not is_in_order:
            raise RequestRejectedError(
                "The request does not follow the announced schedule.", code="schedule-violation"
            )
        if header.round == 1:
            # A training can fail in round 1 because another site rejects it, so twice as many
            # may start.
            limit = self._site.policy.trainings_a_day
            started, continued = map(ledger.count_recent_trainings, (1, 2))
            if continued >= limit or started >= 2 * limit:
                raise RequestRejectedError(
                    f"Rate limit reached (trainings_a_day={limit}). Train later, or ask the site "
                    "to raise the limit.",
                    code="rate-limit",
                )
            for note in self._site.get_budget_notes(ledger.read_spending()):
                logger.warning(note)

    def _enforce_budget(self, privacy: accounting.DPGuarantee, spending: Spending) -> None:
        """The whole training must fit the budget from round 1, so that none stops halfway."""
        training_budget, policy = privacy.site_budget_mu_squared, self._site.policy
        if accounting.exceeds_budget(spending.latest_mu_squared, training_budget):
            raise RequestRejectedError(
                "The noise multiplier is too small for the training's epsilon.",
                code="insufficient-noise",
            )
        # The site converts with its own delta, since the server's could understate epsilon.
        if not policy.budget and accounting.exceeds_budget(
            training_budget, accounting.compute_mu_squared(policy.max_epsilon, policy.delta)
        ):
            raise RequestRejectedError(
                f"The epsilon exceeds the site's limit (max_epsilon={policy.max_epsilon:g}"
                f" at delta={policy.delta:g}). Train with a smaller --epsilon.",
                code="epsilon-too-large",
            )
        if accounting.exceeds_budget(
            spending.earlier_mu_squared + training_budget,
            accounting.compute_mu_squared(policy.budget or policy.max_total_epsilon, policy.delta),
        ):
            raise RequestRejectedError(
                "The training would exceed the site's privacy budget "
                f"({'budget' if policy.budget else 'max_total_epsilon'}). Ask the site what "
                "remains, and train with a smaller --epsilon.",
                code="budget-exceeded",
            )

    def _create_masker(self, header: RequestHeader) -> PairwiseMasker | None:
        """Take the peers' keys from the accepted roster, never from the server."""
        if not header.roster_fingerprint:
            return None
        federation, local_key = self._site.federation, self._site.keys.public.encoded
        roster = federation.roster
        if header.roster_fingerprint != federation.fingerprint or local_key not in roster.values():
            raise RequestRejectedError(
                f"The roster is not accepted. {_ACCEPT_REMEDY}", code="roster-not-accepted"
            )
        keys = [key for name, key in roster.items() if name in (header.participants or roster)]
        min_site_count = max(min(federation.quorum or len(roster), len(roster)), 2)
        if local_key not in keys or len(keys) < min_site_count:
            raise RequestRejectedError(
                f"The participants must be at least {min_site_count} sites, including this one.",
                code="too-few-participants",
            )
        roster_keys = [PublicKeys.parse(key).agreement for key in keys]
        return PairwiseMasker(self._site.keys.agreement, roster_keys)

    def _validate_delivery(self, header: RequestHeader, ledger: Ledger) -> None:
        """Check the model's metadata against the training, as far as this site can."""
        config = header.config
        assert config.model
        stated, provenance = config.model.privacy, config.model.origin
        is_valid = stated == config.privacy
        if stated and config.privacy:
            spent = stated.sites_per_cardholder * ledger.read_spending().latest_mu_squared
            is_valid = stated.epsilon >= accounting.compute_epsilon(spent, stated.delta) - 1e-5
        participants = header.participants or tuple(self._site.federation.roster)
        if not (
            is_valid
            and provenance
            and provenance.split == config.split
            and (provenance.roster == participants or not header.roster_fingerprint)
            and not config.model.tuning
        ):
            raise RequestRejectedError(
                "The delivered model's metadata does not match this training.",
                code="model-mismatch",
            )


@lru_cache(maxsize=1)
def _load_dataset(store: Store, revision: int) -> FeatureDataset:
    """Return the same object for each request of a training, so that it caches its batches."""
    return FeatureDataset.from_store(store).restrict_to_revision(revision)


def clear_feature_cache() -> None:
    """Release the features that this process keeps in memory between requests."""
    _load_dataset.cache_clear()
    clear_store_cache()


def _hash_invariants(header: RequestHeader, dataset: FeatureDataset) -> str:
    """Hash everything that must not change during a training."""
    config = header.config
    settings = header.schedule, header.roster_fingerprint, header.participants
    photos = [(photo.key, *vars(photo.labels).values()) for photo in dataset.photos]
    invariants = settings, config.privacy, config.split, config.species, photos
    return hashlib.sha256(repr(invariants).encode()).hexdigest()
