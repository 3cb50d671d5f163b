"""Selects the photos that a reply without noise may cover, and limits how often they are scored."""

import hashlib
from itertools import compress
from typing import Any

import numpy as np

from patchid_client.node.cohorts import Candidate, Member, update_cohorts
from patchid_client.node.ledger import Ledger
from patchid_client.node.site_directory import SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST, VALIDATION
from patchid_common.errors import RequestRejectedError
from patchid_common.model.model_file import Model
from patchid_common.protocol.messages import RequestHeader
from patchid_common.protocol.requests import EvaluationRequest, Request, ValidationRequest

RETIREMENT_FRACTION = 0.75
"""Cardholders above this fraction of the evaluation limit are excluded once their group grows."""


def select_disclosed_photos(
    site: SiteDirectory,
    ledger: Ledger,
    dataset: FeatureDataset,
    header: RequestHeader,
    request: Request[Any],
) -> FeatureDataset:
    """Restrict `dataset`, and record in `ledger` what the reply to `request` discloses.

    Cohorts change only in round 1, and only after the operator has changed the store. If the server
    could make one site drop cardholders, it could subtract two totals to get that site's reply.

    Raises:
        RequestRejectedError: If a cardholder would exceed `max_evaluations_per_cardholder`.
    """
    candidates, members = site.identify_photos(dataset), ledger.read_cohorts()
    if header.round == 1:
        changes = _compute_cohort_changes(site, ledger, members, candidates)
        ledger.save_cohorts(changes)
        members |= changes
    is_released = (photo_id in members and members[photo_id].is_active for photo_id in candidates)
    released = dataset.select_cohorts(list(compress(dataset.photos, is_released)))

    match request:
        case ValidationRequest():
            models = [hashlib.sha256(request.heads.tobytes()).digest()]
        case EvaluationRequest():
            models = list(map(_hash_model, request.list_models(header.config)))
        case _:
            return released
    photos = released.get_split_photos(request.split, header.config.split)
    cardholders = {site.hash_cardholder(photo.labels.cardholder, request.split) for photo in photos}
    ledger.charge_evaluation(request.split, models, cardholders)
    limit = site.policy.max_evaluations_per_cardholder
    if cardholders & ledger.find_evaluated_cardholders(request.split, limit):
        raise RequestRejectedError(
            f"Evaluation limit reached (max_evaluations_per_cardholder={limit}). The site must add "
            "new cardholders, or raise the limit.",
            code="evaluation-limit",
        )
    return released


def _compute_cohort_changes(
    site: SiteDirectory,
    ledger: Ledger,
    members: dict[bytes, Member],
    candidates: dict[bytes, Candidate],
) -> dict[bytes, Member]:
    """Update the cohorts. Growing groups exclude cardholders above `RETIREMENT_FRACTION`."""
    changes = update_cohorts(members, candidates, site.policy.cohort_limits)
    growing_groups = {member.group for key, member in changes.items() if key not in members}
    model_count = int(RETIREMENT_FRACTION * site.policy.max_evaluations_per_cardholder)
    retired = set().union(
        *(ledger.find_evaluated_cardholders(split, model_count) for split in (VALIDATION, TEST))
    )
    if not retired or not growing_groups:
        return changes
    remaining = {
        photo_id: candidate
        for photo_id, candidate in candidates.items()
        if candidate.group not in growing_groups
        or site.hash_cardholder(candidate.cardholder, candidate.group.split) not in retired
    }
    return update_cohorts(members, remaining, site.policy.cohort_limits)


def _hash_model(model: Model) -> bytes:
    """Hash everything that affects a test reply. Repeating the same model discloses nothing new."""
    fields = {"threshold", "limits", "needs", "card_widths", "copies"}
    digest = hashlib.sha256(model.description.model_dump_json(include=fields).encode())
    digest.update(model.head.tobytes())
    digest.update(model.probes.get("novelty_axes", np.empty(0)).tobytes())
    return digest.digest()
