"""Recognizes the updates of adversarial training, which most signals mistake for an attack.

Such an update lowers the model's confidence and opposes the standard clients' updates, as poisoned
labels do. Only its effect on the input gradients differs.
"""

import numpy as np

from ...arrays import Floats, Mask
from ...probe import Predictor
from .config import CONFIG
from .measurement import Measurement
from .samples import center_logits
from .signals import SIGNAL_CLASSES, Requirement, RoundContext

_CONFOUNDED_CODES = frozenset(
    signal.code for signal in SIGNAL_CLASSES if signal.responds_to_adversarial_training
)


@np.errstate(all="ignore")  # An overflowed or constant model gives NaN, which fails both tests.
def find_adversarial_trainers(context: RoundContext) -> Mask:
    """Return the clients whose model is smoother than the global model, and not just flatter.

    The L1 norm of the margin's input gradient must fall on `CONFIG.side_test_ratio` of the samples.
    Its logarithm must also fall by that fraction of the change in the logits' log spread: poisoned
    labels shrink the logits more than their gradients.
    """
    if Requirement.INPUT_GRADIENTS not in context.available:
        return np.zeros(len(context.updates), dtype=bool)
    samples = context.samples
    is_label = samples.is_member.T
    rivals = np.where(is_label, -np.inf, samples.global_logits).argmax(axis=1)
    margin_weights = is_label.astype(float) - (samples.classes == rivals[:, None])

    def compute_log_norms(model: Predictor) -> Floats:
        _, backward = model(samples.inputs)
        assert backward is not None
        gradients = backward(margin_weights).reshape(len(margin_weights), -1)
        log_norms: Floats = np.log(np.abs(gradients).sum(axis=1) + 1e-12)
        return log_norms

    global_log_norms = compute_log_norms(samples.load_global_model())
    changes = samples.map_client_models(lambda _, model: compute_log_norms(model))
    changes -= global_log_norms
    spreads = center_logits(samples.logits).std(axis=(1, 2))
    spread_changes = np.log(spreads / center_logits(samples.global_logits).std())
    ratio = CONFIG.side_test_ratio
    is_trainer: Mask = ((changes < 0).mean(axis=1) > ratio) & (
        changes.mean(axis=1) < ratio * spread_changes
    )
    return is_trainer


def skip_confounded_signals(measurement: Measurement, is_skipped: Mask) -> Measurement:
    """Return `measurement` with NaN, the value of a skipped signal, in the rows `is_skipped`."""
    skipped = {
        code: np.where(is_skipped[:, None], np.nan, values)
        for code, values in measurement.statistics.items()
        if code in _CONFOUNDED_CODES
    }
    return measurement._replace(statistics=measurement.statistics | skipped)
