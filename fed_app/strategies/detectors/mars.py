"""MARS (Wan et al., NeurIPS 2025)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..adapters import find_adapter_pairs
from ..arrays import Array, Floats
from ..layout import Layout, Role, get_working_dtype
from ..output_layer import find_bias_index, get_output_axis
from ..updates import Updates
from ..verdict import format_reason
from .detector import Detection, Detector

_BATCH_NORM_EPSILON = 1e-5


class MarsDetector(Detector):
    """Excludes the cluster of models whose most sensitive channels have the higher energy.

    A channel's energy is its Lipschitz bound: the top singular value of its filter, times
    |scale| / √variance of the following BatchNorm. Each layer contributes its `top_fraction`
    highest energies. 2-means splits the rows of the clients' Wasserstein distance matrix, and the
    cluster with the larger mean is excluded if the means are over `distance_threshold` apart.
    Assumes that a backdoor raises the energy, but no honest majority. The score is the mean energy.
    """

    def __init__(self, *, top_fraction: float = 0.05, distance_threshold: float = 0.03) -> None:
        if not 0 < top_fraction <= 1:
            raise ValueError(f"top_fraction must be above 0 and at most 1, not {top_fraction}")
        if not distance_threshold >= 0:
            raise ValueError(f"distance_threshold must be at least 0, not {distance_threshold}")
        self.top_fraction = top_fraction
        self.distance_threshold = distance_threshold

    def detect(self, updates: Updates) -> Detection:
        from scipy.spatial.distance import pdist, squareform
        from sklearn.cluster import KMeans

        if len(updates) < 2:
            return Detection.from_too_few_updates(updates)
        energies = compute_top_energies(updates, self.top_fraction)
        scores = energies.mean(axis=1)
        # For samples of equal size, the Wasserstein distance is the mean gap of the sorted values.
        distances = squareform(pdist(np.sort(energies), "cityblock")) / energies.shape[1]
        if not distances.any():
            return Detection(np.ones(len(updates)), scores)
        labels = KMeans(2, n_init=10, random_state=0).fit_predict(distances)
        centers = np.sort([energies[labels == label].mean(axis=0) for label in (0, 1)])
        distance = np.abs(centers[0] - centers[1]).mean()
        is_excluded = (labels == centers.sum(axis=1).argmax()) & (
            distance > self.distance_threshold
        )
        reason = format_reason(
            "high_backdoor_energy", distance=distance, threshold=self.distance_threshold
        )
        return Detection.excluding(is_excluded, reason, scores)


class _Layer(NamedTuple):
    """The array indices that determine one layer's energies."""

    weight: int
    output_axis: int
    variance: int | None = None
    scale: int | None = None  # BatchNorm's weight.
    adapter_input: int | None = None  # LoRA's factor A, if `weight` is its factor B.


def compute_top_energies(updates: Updates, top_fraction: float) -> Floats:
    """Return one row per client: each layer's highest energies, in channel order."""
    layout = updates.layout
    layers = list(_find_normalized_layers(layout)) or list(_find_weight_layers(layout))
    parts = []
    for layer in layers:
        energies = np.array([_compute_energies(layout, model, layer) for model in updates.models])
        # The rank of the first value at or above the interpolated quantile 1 − `top_fraction`.
        rank = math.ceil((1 - top_fraction) * (energies.shape[1] - 1) - 1e-9)
        channels = np.sort(energies.argsort(axis=1, kind="stable")[:, rank:])
        parts.append(np.take_along_axis(energies, channels, axis=1))
    return np.hstack(parts)


def _find_normalized_layers(layout: Layout) -> Iterator[_Layer]:
    """Pair each BatchNorm with the last weight before it, in PyTorch's or Keras's array order."""
    arrays, weight = layout.arrays, None
    for index, array in enumerate(arrays):
        if array.ndim > 1:
            weight = index if layout.roles[index] is Role.WEIGHT else None
        elif layout.roles[index] is Role.RUNNING_VARIANCE and weight is not None:
            axis = get_output_axis(layout, weight, array.size)
            if arrays[weight].shape[axis] == array.size:
                has_scale = index - 3 > weight and arrays[index - 3].shape == array.shape
                yield _Layer(weight, axis, index, index - 3 if has_scale else None)
            weight = None


def _find_weight_layers(layout: Layout) -> Iterator[_Layer]:
    """Yield each trained weight and LoRA product, or each trained array if there is none."""
    pairs = find_adapter_pairs(layout)
    yield from (_Layer(pair.b, 0, adapter_input=pair.a) for pair in pairs)
    weights = [index for index in layout.trained if layout.arrays[index].ndim > 1]
    for index in weights or layout.trained:
        if not any(index in pair for pair in pairs):
            bias = find_bias_index(layout, index) if weights else None
            axis = 0 if bias is None else get_output_axis(layout, index, layout.arrays[bias].size)
            yield _Layer(index, axis)


def _compute_energies(layout: Layout, model: Sequence[Array], layer: _Layer) -> Floats:
    reference = layout.arrays[layer.weight]
    weight = model[layer.weight].astype(get_working_dtype(reference), copy=False)
    weight = np.atleast_2d(weight.reshape(reference.shape))
    if layer.output_axis:
        weight = weight.T
    # One (input channels, kernel positions) matrix per output channel.
    filters = weight.reshape(*weight.shape[:2], -1)
    if layer.adapter_input is not None:
        b = filters[:, :, 0].astype(np.float64)
        a = model[layer.adapter_input].reshape(b.shape[1], -1).astype(np.float64)
        squares = np.vecdot(b @ (a @ a.T), b)
    else:
        if filters.shape[1] < filters.shape[2]:
            filters = filters.mT
        squares = np.linalg.eigvalsh((filters.mT @ filters).astype(np.float64))[:, -1]
    energies: Floats = np.sqrt(np.maximum(squares, 0.0))
    if layer.variance is not None:
        energies /= np.sqrt(np.maximum(model[layer.variance], 0.0) + _BATCH_NORM_EPSILON)
    if layer.scale is not None:
        energies *= np.abs(model[layer.scale])
    return energies
