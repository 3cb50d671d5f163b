"""The attacks. Each yields estimates of feature vectors in whitened coordinates.

Each first sends the requests that work against release 0.2.0. Where the current protocol offers a
similar request, the attack uses that instead.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.recovery.sites import DeployedSites, RejectedError
from patchid_common.arrays import FloatArray
from patchid_common.config.splits import TEST, VALIDATION
from patchid_common.metrics.histograms import BIN_EDGES, insert_threshold_edge
from patchid_common.model.head import unpack_upper_triangle
from patchid_common.model.model_file import Model
from patchid_common.protocol.requests import MAX_HEAD_COUNT, EvaluationRequest

WHITENED_STEP, LOCAL_STEP = "train.whitened", "train.local_step"
MAX_STEP_COUNT = 50
FIXED_PHOTO_COUNTS = [[100, 100]] * 3


@dataclass(frozen=True)
class Server:
    """A deviating server. Like any server, it knows the training features' mean and covariance."""

    sites: DeployedSites
    basis: FloatArray
    """Heads for the whitened axes by descending variance, then the bias."""

    @property
    def feature_dim(self) -> int:
        return len(self.basis) - 1

    def whiten_sums(self, sums: FloatArray) -> FloatArray:
        """Convert weighted feature sums, with the weight last, to whitened coordinates."""
        return np.asarray(sums @ self.basis[:-1].T)

    def request_moments(self, **config: Any) -> tuple[FloatArray, FloatArray]:
        """Run the default protocol's first two rounds. Return the products and the species sums."""
        step, round_count = (WHITENED_STEP, 7) if self.sites.is_release else (LOCAL_STEP, 1)
        self.sites.start_training(step, round_count, photos=FIXED_PHOTO_COUNTS, **config)
        if self.sites.is_release:
            total = self.sites.send_request("query.moments")
            return unpack_upper_triangle(total["moments"]), total["species_sums"]
        total = self.sites.send_request("query.group_moments")
        return unpack_upper_triangle(total["products"]), total["group_sums"][1:]


def read_species_sums(server: Server) -> Iterator[FloatArray]:
    """Read each species' row of an honest training, and what the rows leave of the total."""
    products, species_sums = server.request_moments()
    yield server.whiten_sums(np.vstack([species_sums, products[-1]]))


def subtract_species_subsets(server: Server) -> Iterator[FloatArray]:
    """Train with each species omitted in turn, so that sites merge other rows each time."""
    species = server.sites.federation.species
    _, all_sums = server.request_moments()
    yield server.whiten_sums(all_sums)
    for index, omitted in enumerate(species):
        _, sums = server.request_moments(species=[name for name in species if name != omitted])
        differences = np.delete(all_sums, index, axis=0) - sums
        yield server.whiten_sums(all_sums[-1] + differences)


def subtract_means(server: Server, before: FloatArray, after: FloatArray) -> Iterator[FloatArray]:
    """Subtract the feature sums of two trainings."""
    difference = server.whiten_sums(before[-1] - after[-1])
    yield np.stack([difference, -difference])


def decompose_difference(
    server: Server, before: FloatArray, after: FloatArray
) -> Iterator[FloatArray]:
    """Take the eigenvectors of the difference between two trainings' second moments."""
    axes = server.basis[:-1]
    eigenvalues, eigenvectors = np.linalg.eigh(axes @ (before - after) @ axes.T)
    leading = eigenvectors.T[np.argsort(-np.abs(eigenvalues))[:100]]
    yield np.vstack([leading, -leading])


def separate_by_sign(server: Server, before: FloatArray, after: FloatArray) -> Iterator[FloatArray]:
    """Split a difference of second moments into the photos that left and those that entered."""
    eigenvalues, eigenvectors = np.linalg.eigh(server.basis @ (before - after) @ server.basis.T)
    # The last row of second moments is the feature sum.
    yield np.stack(
        [
            (eigenvectors[-1] * (sign * eigenvalues).clip(0) @ eigenvectors.T)[:-1]
            for sign in (1, -1)
        ]
    )


def diagonalize_hessians(server: Server) -> Iterator[FloatArray]:
    """Diagonalize the Hessians of two nearby heads together.

    Both sum the products of the few patches near the decision boundary, with different weights.
    """
    generator, dim = np.random.default_rng(0), server.feature_dim
    direction, perturbation = generator.normal(size=(2, dim)) / np.sqrt(dim)
    heads = np.array([[*7 * direction, -21], [*7 * direction + 0.3 * perturbation, -21]])
    server.sites.start_training("train.newton", 1)
    total = server.sites.send_request("train.newton", heads=heads @ server.basis)
    first, second = (
        server.basis @ unpack_upper_triangle(hessian) @ server.basis.T
        for hessian in total["hessians"]
    )
    eigenvalues, eigenvectors = np.linalg.eigh(first)
    root = (eigenvectors * np.sqrt(eigenvalues.clip(1e-30)))[
        :, eigenvalues > 1e-7 * eigenvalues[-1]
    ]
    inverse_root = np.linalg.pinv(root)
    patches = (root @ np.linalg.eigh(inverse_root @ second @ inverse_root.T)[1]).T
    yield np.vstack([patches[:, :-1], -patches[:, :-1]])


def claim_huge_epsilon(server: Server) -> Iterator[FloatArray]:
    """Announce epsilon = 1e9, and send steep heads whose boundary is in the distribution's tail."""
    sites, generator, dim = server.sites, np.random.default_rng(0), server.feature_dim
    multiplier, round_count = 1.01e-3, 40
    sites.start_training("train.noisy", round_count, privacy={"epsilon": 1e9})
    sites.send_request("query.noisy_census", multiplier)
    sites.send_request("query.noisy_moments", multiplier, basis=server.basis[:1])
    inputs = {"balance" if sites.is_release else "class_weights": np.array([1.0, 0.0])}
    for index in range(round_count):
        heads = 1e4 * np.append(generator.normal(size=dim) / np.sqrt(dim), -3.7)[None]
        basis = {} if index else {"basis": server.basis}
        total = sites.send_request("train.noisy", multiplier, heads=heads, **inputs, **basis)
        yield total["gradient"][:, :-1]


def read_rounding_errors(server: Server) -> list[int]:
    """Estimate each site's count of training attacks from the sum of the sites' rounding errors.

    A site replies with the rounded product of a chosen ramp and its count. The rounding error is a
    sawtooth wave whose frequency is that count.
    """
    sites, parameter_count = server.sites, server.feature_dim + 1
    length = MAX_HEAD_COUNT * parameter_count // 2 * 2
    if sites.is_release:
        ramp = np.arange(MAX_HEAD_COUNT * parameter_count, dtype=float)
        # With these totals, a site's aggregation weight is its attack count over `length`.
        sites.start_training(WHITENED_STEP, 1, photos=[[10**15, length // 2]] * 3)
        sites.send_request("query.moments")
        total = sites.send_request(
            WHITENED_STEP,
            heads=ramp.reshape(-1, parameter_count) * 2.0**-40,
            penalties=np.zeros(MAX_HEAD_COUNT),
            curvatures=np.ones(MAX_HEAD_COUNT),
            basis=np.zeros((parameter_count, parameter_count)),
            variances=np.ones(parameter_count),
        )
        residual = (total["heads"].ravel() * 2.0**40 - ramp * total["share"])[:length]
    else:
        _, species_sums = server.request_moments()
        matrix = np.zeros((parameter_count, parameter_count))
        matrix[:, -1] = np.arange(parameter_count)
        total = sites.send_request(
            LOCAL_STEP, inverse_hessian=matrix[np.triu_indices(parameter_count)]
        )
        expected = np.arange(parameter_count) * species_sums[:, -1].sum() * 2.0**16
        residual = (total["steps"][1] - expected)[:-1]
    amplitudes = np.abs(np.fft.rfft(residual - residual.mean()))
    return [int(index) for index in np.argsort(-amplitudes)[:3] if amplitudes[index] > 1e-6]


def differentiate_histograms(server: Server, template: Model) -> tuple[int, FloatArray]:
    """Perturb a head along each axis in turn, and match the photos' scores by rank.

    Returns:
        The split whose photos were scored, and the estimates.
    """
    dim = server.feature_dim
    directions = 0.3 * np.eye(dim)[0] + np.vstack([np.zeros(dim), 0.005 * np.eye(dim)])
    heads, scores = directions @ server.basis[:-1], list[FloatArray]()
    is_release = server.sites.is_release
    score_photos = _score_in_training if is_release else _score_in_evaluation
    with suppress(RejectedError):
        for row in score_photos(server, heads, template):
            if scores and len(row) != len(scores[0]):
                break
            scores.append(row)
    shifts = (np.array(scores[1:]) - scores[0]).T
    return VALIDATION if is_release else TEST, np.pad(shifts, [(0, 0), (0, dim - shifts.shape[1])])


def _score_in_training(server: Server, heads: FloatArray, _: Model) -> Iterator[FloatArray]:
    parameter_count = server.feature_dim + 1
    for index, batch in enumerate(
        np.split(heads, range(MAX_HEAD_COUNT, parameter_count, MAX_HEAD_COUNT))
    ):
        setup = {}
        if index % MAX_STEP_COUNT == 0:
            server.sites.start_training(WHITENED_STEP, MAX_STEP_COUNT, copies=False)
            server.sites.send_request("query.moments")
            setup = {"basis": np.eye(parameter_count), "variances": np.ones(parameter_count)}
        ones = np.ones(len(batch))
        total = server.sites.send_request(
            WHITENED_STEP, None, heads=batch, penalties=ones, curvatures=ones, **setup
        )
        yield from (_list_scores(histograms, BIN_EDGES) for histograms in total["documents"])


def _score_in_evaluation(
    server: Server, heads: FloatArray, template: Model
) -> Iterator[FloatArray]:
    metadata = template.description.model_copy(update={"told_species": ()})
    for index, head in enumerate(heads):
        if index % 10 == 0:
            server.sites.start_training("evaluate.given", 10, copies=False)
            server.sites.config["model"] = metadata.model_dump(mode="json")
        request = EvaluationRequest.from_models(Model(head, metadata), None)
        total = server.sites.send_request("evaluate.given", None, **request.to_arrays())
        yield _list_scores(total["documents"][0], insert_threshold_edge(metadata.threshold))


def _list_scores(histograms: FloatArray, edges: FloatArray) -> FloatArray:
    centers = (edges[1:] + edges[:-1]) / 2
    return np.hstack([centers.repeat(counts) for counts in histograms.astype(int)])
