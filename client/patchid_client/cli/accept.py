"""`patchid client accept`, and the checks that it has in common with the other site commands."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

import httpx

from patchid_client.feature_store.reader import Store
from patchid_client.node.connection_state import describe_connection_error
from patchid_client.node.policy import Policy
from patchid_client.node.site_directory import PUBLIC_KEY_FILE, SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_common.errors import PatchIDError
from patchid_common.io.console import escape_unprintable, logger
from patchid_common.protocol.federation_file import FEDERATION_FILE, FederationFile

_FIELDS_REQUIRING_FILE = "address", "species", "split_seed", "recipe"
"""The roster fingerprint does not cover these, so a change fetched from the server is rejected."""


def run_accept(options: Namespace) -> None:
    """Replace the site's federation file, after the operator has confirmed its fingerprint."""
    site = SiteDirectory(options.directory)
    proposed = (
        FederationFile.load(options.federation) if options.federation else _fetch_federation(site)
    )
    if site.keys.public.encoded not in proposed.roster.values():
        raise PatchIDError(
            f"The roster of {options.federation or 'the server'} does not contain this site's key. "
            f"Send {site.path / PUBLIC_KEY_FILE} to the coordinator, and accept after enrolment.",
            code="site-not-enrolled",
        )
    validate_store(site.dataset.store, proposed, site.policy)
    expected_digits = "".join(" ".join(options.fingerprint or ()).lower().split())
    if options.fingerprint and expected_digits != proposed.fingerprint.replace(" ", ""):
        raise PatchIDError(
            f"Not accepted: the roster's fingerprint is {proposed.fingerprint}, which differs from "
            "--fingerprint. Resolve the difference with the other sites and the coordinator.",
            code="fingerprint-mismatch",
        )
    print(f"{proposed.format_roster_table()}\n")
    for change in _describe_changes(site.federation, proposed):
        print(escape_unprintable(change))
    if not options.fingerprint:
        print("Confirm the fingerprints directly with the other sites, not through the server.")
        needs_confirmation = not options.federation or _has_trust_change(site.federation, proposed)
        prompt = "Do the other sites see the same fingerprint for the whole roster?"
        if needs_confirmation and not _prompt_for_confirmation(prompt):
            raise PatchIDError(
                "Not accepted: the roster and the quorum are unconfirmed. Confirm the fingerprint "
                "of the whole roster with the other sites, then pass it as --fingerprint.",
                code="roster-unconfirmed",
            )
    # The fingerprint does not cover the split.
    seed = proposed.split_seed
    if seed not in (site.federation.split_seed, options.split_seed) and not (
        _prompt_for_confirmation(f"Change split_seed to {seed}?")
    ):
        raise PatchIDError(
            f"Not accepted: split_seed changes from {site.federation.split_seed} to {seed}. To "
            f"confirm that, pass --split-seed {seed}.",
            code="split-unconfirmed",
        )
    proposed.save(site.path / FEDERATION_FILE)
    print("Accepted.")
    print_budget_notes(site := SiteDirectory(site.path))
    if note := site.get_withholding_note():
        print(note)


def validate_store(store: Store, federation: FederationFile, policy: Policy) -> None:
    """Check that the store has the federation's recipe and the policy's minimum of cardholders."""
    if differences := store.recipe.describe_differences(federation.recipe):
        raise PatchIDError(
            f"The recipe of {store.directory} differs from the federation's ({differences}). Pass "
            "the photos to `patchid client init`, which prepares them with the right recipe.",
            code="recipe-mismatch",
        )
    cardholder_count = len(FeatureDataset(store, store.photos).cardholders)
    if cardholder_count < policy.min_cardholders:
        raise PatchIDError(
            f"{store.directory} contains {cardholder_count} cardholders (policy minimum: "
            f"{policy.min_cardholders}). Aggregates over few cardholders reveal information about "
            "each of them. Add cardholders, or lower --min-cardholders.",
            code="too-few-cardholders",
        )
    if unlisted_species := sorted(set(store.species) - set(federation.species)):
        logger.warning(
            "Species that the federation does not list are counted as other species: "
            f"{', '.join(unlisted_species)}."
        )


def print_budget_notes(site: SiteDirectory) -> None:
    for note in site.get_budget_notes(site.read_spending()):
        print(note)


def _fetch_federation(site: SiteDirectory) -> FederationFile:
    from patchid_client.node.connection import ServerConnection

    try:
        with ServerConnection(site) as connection:
            proposed = connection.fetch_federation()
    except httpx.HTTPError as error:
        raise PatchIDError(
            f"{describe_connection_error(error)} Alternatively, pass a federation file.",
            code="connection-failed",
        ) from None
    for field in _FIELDS_REQUIRING_FILE:
        if getattr(proposed, field) != getattr(site.federation, field):
            raise PatchIDError(
                f"The federation's {field} has changed, which cannot be accepted from the server. "
                f"Ask the coordinator for {FEDERATION_FILE}, and pass that file.",
                code="federation-file-required",
            )
    return proposed


def _has_trust_change(current: FederationFile, proposed: FederationFile) -> bool:
    """Return whether the change could leave this site without an honest peer in a sum."""
    keeps_peers = current.roster.items() <= proposed.roster.items()
    adds_to_quorum = bool(current.roster and proposed.quorum) and proposed.roster != current.roster
    return proposed.quorum != current.quorum or not keeps_peers or adds_to_quorum


def _prompt_for_confirmation(prompt: str) -> bool:
    with suppress(EOFError):
        return sys.stdin.isatty() and input(f"{prompt} [y/N] ").strip().lower() in ("y", "yes")
    return False


def _describe_changes(current: FederationFile, proposed: FederationFile) -> Iterator[str]:
    for name in sorted(current.roster.keys() | proposed.roster.keys()) if current.roster else ():
        old_keys, new_keys = current.roster.get(name), proposed.roster.get(name)
        if not old_keys:
            yield f"{name} joined."
        elif not new_keys:
            yield f"{name} left."
        elif old_keys != new_keys:
            yield f"{name} has a DIFFERENT KEY."
    if (proposed.address, proposed.authority) != (current.address, current.authority):
        yield f"The server has a new certificate, for {proposed.address}."
    if proposed.quorum != current.quorum:
        yield f"The quorum changed from {current.quorum or 'off'} to {proposed.quorum or 'off'}."
    if proposed.split != current.split:
        yield "The split changed. Each new split reveals more about the cardholders in the store."
    if added_species := sorted(set(proposed.species) - set(current.species)):
        yield f"The server will receive photo counts for new species: {', '.join(added_species)}."
