"""Detects adversarial perturbations in a shard, using only the shard and the global model.

An attack adds about ε × the sign of the loss gradient to each input. The residual of a sigma filter
retains that perturbation and omits larger differences, such as edges. For clean samples, the
projection of the gradient sign onto the residual is near 0, or negative if the model has fitted the
residual.

The test is stateless. A clean shard repeats its sampling error in every round, so a sum over rounds
would accumulate that error like an attack.
"""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.training.adversarial_examples import (
    BATCH_SIZE,
    apply_in_batches,
    compute_gradient_sign,
    draw_samples,
)

# The filter's range, in units of ε. An attack moves two equal values at most 2ε apart.
FILTER_RANGE = 2.5
# The minimum mean projection. It exceeds the bias of a clean shard, which is independent of the
# sample count. The projection of a random sign vector has the standard deviation 1.
IMAGE_THRESHOLD, TABLE_THRESHOLD = 0.5, 0.25
# The mean must also be statistically significant, which is the stricter test for small shards.
MIN_STANDARD_ERRORS = 2.5


def detect_perturbation(model: nn.Module, inputs: Tensor, labels: Tensor, eps: float) -> bool:
    """Return whether `inputs` contain an adversarial perturbation of L∞ norm about `eps`."""
    if not eps:
        return False
    inputs, labels = draw_samples(inputs, labels, BATCH_SIZE)
    is_image = inputs.ndim == 4
    compute_residuals = _compute_pixel_residuals if is_image else _compute_column_residuals
    residuals = compute_residuals(inputs, FILTER_RANGE * eps)
    # The gradient at the unfiltered input would correlate with random noise too.
    signs = apply_in_batches(compute_gradient_sign, model, inputs - residuals, labels, seed=0)
    projections = torch.linalg.vecdot(functional.normalize(residuals.flatten(1)), signs.flatten(1))
    # A few samples can underestimate the standard deviation, so that of random signs is its floor.
    standard_error = max(float(projections.std(correction=0)), 1) / len(labels) ** 0.5
    threshold = IMAGE_THRESHOLD if is_image else TABLE_THRESHOLD
    return float(projections.mean()) > max(threshold, MIN_STANDARD_ERRORS * standard_error)


def _compute_pixel_residuals(images: Tensor, max_difference: float) -> Tensor:
    """Subtract from each pixel the mean of its 3×3 window's values within `max_difference`."""
    height, width = images.shape[2:]
    padded = functional.pad(images, (1, 1, 1, 1), value=torch.inf)
    totals, counts = torch.zeros_like(images), torch.zeros_like(images)
    for top, left in product(range(3), repeat=2):
        differences = images - padded[:, :, top : top + height, left : left + width]
        is_in_range = differences.abs() <= max_difference
        totals += differences.where(is_in_range, 0)
        counts += is_in_range
    return totals / counts


def _compute_column_residuals(rows: Tensor, max_difference: float) -> Tensor:
    """Subtract from each value the mean of its column's values within `max_difference`."""
    columns = rows.flatten(1).T.double().contiguous()
    ordered = columns.sort().values
    prefix_sums = functional.pad(ordered.cumsum(1), (1, 0))
    start = torch.searchsorted(ordered, columns - max_difference)
    stop = torch.searchsorted(ordered, columns + max_difference, right=True)
    means = (prefix_sums.gather(1, stop) - prefix_sums.gather(1, start)) / (stop - start)
    return (columns - means).T.reshape(rows.shape).to(rows.dtype)


def reduce_perturbation(model: nn.Module, inputs: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Shift `inputs` by `eps` / 2 in the direction of the negative loss gradient sign.

    Without this step, the PGD perturbation in training would add to the attacker's perturbation.
    The sign only estimates the attack direction, so a step of `eps` / 2 has a smaller error than
    `eps`.
    """
    signs = apply_in_batches(compute_gradient_sign, model, inputs, labels, seed=0)
    return (inputs - eps / 2 * signs).clamp_(0, 1)
