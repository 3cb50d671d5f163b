"""Validates a request, computes its reply and masks it, for simulated and deployed sites."""

import hashlib
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
from threadpoolctl import threadpool_limits

from patchid_client.training import evaluation, statistics, updates
from patchid_client.training.contributions import compute_contribution
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.state import ClientState
from patchid_common.errors import DataDependentError, RequestRejectedError
from patchid_common.privacy.gaussian_mechanism import compute_noisy_sum
from patchid_common.privacy.secure_aggregation import PairwiseMasker
from patchid_common.protocol import requests
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.messages import (
    MalformedRequestError,
    SerializedRequest,
    serialize_arrays,
)
from patchid_common.protocol.replies import Reply
from patchid_common.protocol.requests import Request


def handle_request(
    dataset: FeatureDataset,
    serialized: SerializedRequest,
    state: ClientState,
    masker: PairwiseMasker | None,
) -> tuple[Reply, bytes]:
    """Return the reply before masking, and the bytes to send.

    Args:
        dataset: The site's photos.
        serialized: The request as it was received.
        state: Updated in place. It lasts for one training.
        masker: None sends the reply without secure aggregation.
    """
    header = serialized.header
    if differences := dataset.store.recipe.describe_differences(header.config.recipe):
        raise RequestRejectedError(
            f"The site's store has another recipe ({differences}). "
            "Prepare it again with the federation's recipe.",
            code="recipe-mismatch",
        )
    request = parse_request(serialized, state)
    if header.noise_multiplier is None:
        reply = compute_reply(dataset, header.config, request, state)
    else:
        reply = _compute_noisy_reply(dataset, header.config, request, header.noise_multiplier)
    if not reply.is_finite():
        raise DataDependentError(
            "The site's reply is not finite. Check its store, or prepare it again.",
            code="reply-not-finite",
        )
    # A reply depends on what earlier requests left in `state`. If masks depended on the last
    # request alone, a server could initialize the sites differently so that all but one add zero
    # (Pasquini, Francati and Ateniese, CCS 2022). With a hash chain, such masks never cancel.
    digest = hashlib.sha256(bytes.fromhex(state.transcript_digest) + serialized.digest).digest()
    state.transcript_digest = digest.hex()
    if masker is None:
        return reply, serialize_arrays(reply.to_arrays())
    masked = masker.mask_arrays(reply.to_arrays(), reply.get_fractional_bits(), digest)
    return reply, serialize_arrays(masked)


def parse_request(serialized: SerializedRequest, state: ClientState) -> Request[Any]:
    """Build the typed request, with persistent inputs from `state`, and save new ones there.

    A wrong shape must fail here, and not only if some cardholder's photos happen to reach it.
    """
    header, request_class = serialized.header, serialized.header.request_class
    persistent = [name for name, spec in request_class.get_specs().items() if spec.is_persistent]
    saved = {name: values for name in persistent if (values := getattr(state, name)) is not None}
    try:
        request = request_class(**saved | serialized.arrays)
        request.resolve_reply_shapes(header.config)
    except TypeError, ValueError:
        raise MalformedRequestError from None
    if not (
        all(
            values.dtype == np.float64 and np.isfinite(values).all()
            for values in serialized.arrays.values()
        )
        and isinstance(request, requests.ModelRequest) == bool(header.config.model)
        and request.is_consistent(header.config)
        and request.is_private == bool(header.config.privacy)
        and bool(request.sensitivity) == bool(header.noise_multiplier)
    ):
        raise MalformedRequestError
    for name in persistent:
        setattr(state, name, getattr(request, name))
    return request


def compute_reply[ReplyT: Reply](
    dataset: FeatureDataset, config: TrainingConfig, request: Request[ReplyT], state: ClientState
) -> ReplyT:
    """Compute the reply to a request without noise."""
    reply: Reply
    # A large store is read by a thread pool, with which OpenBLAS's threads would contend.
    with nullcontext() if dataset.store.is_cached else threadpool_limits(1):
        match cast(Request[Any], request):
            case requests.StatisticsRequest():
                reply = statistics.compute_statistics(dataset, config)
            case requests.PreflightRequest():
                reply = statistics.compute_store_flags(dataset)
            case requests.GroupMomentsRequest():
                reply = statistics.compute_group_moments(dataset, config, state)
            case requests.LocalStepRequest() as local_step:
                reply = statistics.compute_local_step(local_step, state)
            case requests.ValidationRequest(heads=heads):
                reply = evaluation.compute_validation_scores(dataset, config, heads).scores
            case requests.MomentsRequest():
                reply = statistics.compute_moments(dataset, config)
            case requests.SetupRequest() as setup:
                reply = updates.apply_setup(config, setup, state)
            case requests.WhitenedStepRequest() as step:
                reply = updates.compute_whitened_step(dataset, config, step)
            case requests.NewtonRequest() as newton:
                reply = updates.compute_newton_terms(dataset, config, newton)
            case requests.AdamEpochRequest() as epoch:
                reply = updates.compute_adam_update(dataset, config, epoch, state)
            case requests.EvaluationRequest() as test:
                reply = evaluation.compute_evaluation_scores(dataset, config, test, state)
            case _:
                raise TypeError(f"{type(request).__name__} requires a noise multiplier")
    return cast(ReplyT, reply)


def _compute_noisy_reply(
    dataset: FeatureDataset, config: TrainingConfig, request: Request[Any], noise_multiplier: float
) -> Reply:
    photos_by_cardholder = defaultdict(list)
    for photo in dataset.get_split_photos(request.split, config.split):
        photos_by_cardholder[photo.labels.cardholder].append(photo)
    arrays = compute_noisy_sum(
        (
            compute_contribution(dataset.store, photos, config, request).to_arrays()
            for photos in photos_by_cardholder.values()
        ),
        request.resolve_reply_shapes(config),
        sensitivity=request.sensitivity,
        noise_multiplier=noise_multiplier,
    )
    return cast(Reply, request.reply_class(**arrays))
