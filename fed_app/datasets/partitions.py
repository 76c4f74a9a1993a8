"""Partitions a training set among simulated clients and the server."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fed_app.datasets.dataset import Indices
from fed_app.errors import FedwardError

SCHEMES = ("iid", "dirichlet")
TARGET_BIN_COUNT = 10


def compute_strata(labels: NDArray[Any]) -> Indices:
    """Return class labels unchanged, or the quantile bin of each regression target."""
    if labels.dtype.kind != "f" or not labels.size:
        return labels.astype(np.int64, copy=False)
    edges = np.quantile(labels, np.arange(1, TARGET_BIN_COUNT) / TARGET_BIN_COUNT)
    return np.searchsorted(edges, labels)


def partition_samples(
    labels: Indices,
    client_count: int,
    scheme: str,
    alpha: float,
    seed: int,
    size_ratio: float = 1.0,
) -> list[Indices]:
    """Return one sorted index array per client: disjoint, non-empty, and covering `labels`.

    `iid` gives equal sizes. `dirichlet` divides each class in proportions drawn from
    Dirichlet(`alpha`), so a smaller `alpha` gives more skew in labels and in sizes. With
    `size_ratio` above 1, the clients' proportions are scaled geometrically from 1 to `size_ratio`.
    """
    if scheme not in SCHEMES:
        raise FedwardError(f"Unknown data.partition {scheme!r}. Choose from: {', '.join(SCHEMES)}.")
    if not 1 <= client_count <= len(labels):
        raise FedwardError(
            f"Cannot divide {len(labels):,} training samples among {client_count:,} clients: "
            "there must be a client, and each needs at least one sample."
        )
    rng = np.random.default_rng(seed)
    sizes = np.geomspace(1, size_ratio, client_count)
    if scheme == "dirichlet":
        client_indices = _assign_by_dirichlet(labels, sizes, alpha, rng)
    elif size_ratio == 1:
        client_indices = rng.permutation(len(labels)) % client_count
    else:
        bounds = np.cumsum(sizes)[:-1] / sizes.sum() * len(labels)
        client_indices = np.searchsorted(bounds, rng.permutation(len(labels)) + 0.5)
    _fill_empty_shards(client_indices, client_count, rng)
    return _group_by_client(client_indices, client_count)


def partition_by_site(sites: Indices, client_count: int) -> list[Indices]:
    """Return the sorted sample indices of each site. There must be one client per site."""
    if (site_count := int(sites.max()) + 1) != client_count:
        raise FedwardError(
            f"data.site-column has {site_count:,} sites with training samples, but clients is "
            f"{client_count:,}. Set clients = {site_count}."
        )
    return _group_by_client(sites, client_count)


def _group_by_client(client_indices: Indices, client_count: int) -> list[Indices]:
    sizes = np.bincount(client_indices, minlength=client_count)
    return np.split(np.argsort(client_indices, kind="stable"), np.cumsum(sizes)[:-1])


def hold_out_samples(labels: Indices, count: int, seed: int) -> tuple[Indices, Indices]:
    """Return the sorted indices of `count` held-out samples, and those of the remaining samples.

    The held-out samples are class-balanced if possible.
    """
    if not 0 <= count < len(labels):
        raise FedwardError(
            f"Cannot hold out {count:,} of {len(labels):,} training samples. "
            "Lower defense.anchor-samples."
        )
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    priorities = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels[shuffled] == label)
        priorities[members] = np.arange(len(members))
        # The second half of each class is selected only after the first halves of all classes.
        priorities[members[len(members) // 2 :]] += len(labels)
    order = shuffled[np.argsort(priorities, kind="stable")]
    return np.sort(order[:count]), np.sort(order[count:])


def _assign_by_dirichlet(
    labels: Indices, sizes: NDArray[np.floating], alpha: float, rng: np.random.Generator
) -> Indices:
    if not 0 < alpha < math.inf:
        raise FedwardError(f"data.alpha must be a positive number, not {alpha}.")
    client_indices = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        proportions = rng.dirichlet(np.full(len(sizes), alpha)) * sizes
        bounds = np.cumsum(proportions / proportions.sum())[:-1] * len(members)
        client_indices[members] = np.searchsorted(bounds, np.arange(len(members)) + rng.random())
    return client_indices


def _fill_empty_shards(
    client_indices: Indices, client_count: int, rng: np.random.Generator
) -> None:
    # Rejection sampling until no shard is empty might not terminate for a small `alpha`.
    sizes = np.bincount(client_indices, minlength=client_count)
    for client in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        client_indices[rng.choice(np.flatnonzero(client_indices == largest))] = client
        sizes[largest] -= 1
