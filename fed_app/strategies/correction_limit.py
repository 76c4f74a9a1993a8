"""Selects the part of a rollback that leaves the model's task intact.

Honest clients cancel much of another client's updates in later rounds. Subtracting those updates
whole would apply the cancellation twice, and can cost tens of points of accuracy.
"""

from collections.abc import Iterator

import numpy as np

from .arrays import Array, compute_lower_median
from .buffers import assemble_model
from .probe import Probe
from .rules import Combination
from .updates import Updates
from .whitening import InputSpectrum, compute_input_spectra

MAX_LOSS_RATIO = 1.1
# Added to a classifier's limit, since a ratio alone would freeze a model with a loss near 0.
CROSS_ENTROPY_SLACK = 0.05
SHRINKAGES = (10.0, 3.0, 1.0, 0.3, 0.03)
FRACTIONS = (0.5, 0.25)
# Without samples no loss can select among `SHRINKAGES`, so the ridge is the mean eigenvalue.
UPDATE_SHRINKAGE = 1.0
# Bounds the eigendecomposition of a wide layer.
MAX_UPDATE_ROW_COUNT = 1024


def compute_max_loss(probe: Probe, loss: float) -> float:
    """Return the highest loss on `probe` that a rollback or a repair may raise `loss` to."""
    return MAX_LOSS_RATIO * loss + CROSS_ENTROPY_SLACK * (probe.task == "classification")


def remove_trained_directions(correction: list[Array], kept: Updates) -> list[Array]:
    """Return `correction` without the input directions of the `kept` updates.

    Each row of a layer's update is a combination of that layer's training inputs. Without samples,
    those rows therefore show which directions clean inputs use.
    """
    remainders = []
    for layer, values in zip(kept.layers, correction, strict=True):
        remainder = values.copy()
        rows = kept.layout.view_as_rows(layer, remainder)
        spectrum = InputSpectrum(_sample_update_rows(kept, layer))
        rows[:] = spectrum.remove_used_directions(rows, UPDATE_SHRINKAGE).reshape(rows.shape)
        remainders.append(remainder)
    return remainders


def _sample_update_rows(kept: Updates, layer: int) -> Array:
    """Return up to `MAX_UPDATE_ROW_COUNT` evenly spaced rows of all clients' updates of `layer`."""
    origin = kept.layout.view_as_rows(layer, kept.get_global_layer(layer))
    models = [kept.layout.view_as_rows(layer, model[layer]) for model in kept.models]
    row_count = len(models) * len(origin)
    indices = np.linspace(0, row_count - 1, min(row_count, MAX_UPDATE_ROW_COUNT), dtype=int)
    positions = zip(*np.divmod(indices, len(origin)), strict=True)
    return np.array([models[client][row] - origin[row] for client, row in positions])


def clip_correction(correction: list[Array], kept: Updates) -> list[Array]:
    """Clip `correction` to the median norm of `kept`, which those clients can undo in a round."""
    norm = float(np.sqrt(sum(np.vdot(layer, layer) for layer in correction)))
    limit = compute_lower_median(kept.norms())
    return correction if norm <= limit else [layer * (limit / norm) for layer in correction]


@np.errstate(all="ignore")  # A candidate can overflow, and is then rejected.
def limit_correction(
    correction: list[Array], combination: Combination, kept: Updates, probe: Probe | None
) -> list[Array] | None:
    """Return the part of `correction` to add to `combination`, or None if no part is safe.

    With a `probe`, that is the first candidate whose loss is within `compute_max_loss`.
    Otherwise it is the result of `clip_correction`.
    """
    if probe is None:
        return clip_correction(correction, kept)

    def compute_loss(offsets: list[Array]) -> float:
        layers = list(map(np.add, combination.layers, offsets))
        model = assemble_model(layers, kept, combination.shares)[0]
        return float(probe.compute_losses(probe.load_model(model)).mean())

    max_loss = compute_max_loss(probe, compute_loss([np.zeros_like(part) for part in correction]))
    candidates = _iterate_candidates(correction, kept, probe)
    return next((offsets for offsets in candidates if compute_loss(offsets) <= max_loss), None)


def _iterate_candidates(
    correction: list[Array], kept: Updates, probe: Probe
) -> Iterator[list[Array]]:
    """Yield `correction`, and then parts of it that act less and less on clean samples.

    A backdoor is stored in input directions that clean samples do not use, so those are kept.
    """
    yield correction
    if spectra := compute_input_spectra(probe, kept.layout.arrays):
        for shrinkage in SHRINKAGES:
            yield [
                spectra[layer].remove_used_directions(values, shrinkage)
                if layer in spectra
                else np.zeros_like(values)
                for layer, values in zip(kept.layers, correction, strict=True)
            ]
    for fraction in FRACTIONS:
        yield [fraction * values for values in correction]
