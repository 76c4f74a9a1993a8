"""Removes the backdoors that an audit found."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from ..probe import Probe
from ..repair import Unlearning
from .auditor import AuditError, Auditor, AuditResult
from .config import CONFIG


def repair_backdoors(
    probe: Probe, arrays: Sequence[Array], audit: AuditResult, *, seed: int = 0
) -> list[Array]:
    """Return a copy of the model `arrays` that has unlearned the patterns for `audit.targets`.

    A pattern is only one of the inputs that activate a backdoor, so the search for every kind is
    repeated between the training steps. Measure the cost on samples that are not in `probe`.

    Raises:
        AuditError: `probe` has no weight gradients or allows no audit, or the training diverged.
    """
    if not audit.targets:
        return list(arrays)
    if not probe.compute_weight_gradients:
        raise AuditError("the repair needs a probe with compute_weight_gradients")
    auditor = Auditor(probe, arrays, seed)
    unlearning = Unlearning(auditor.probe, list(arrays), range(len(arrays)))
    model = auditor.load_margins(arrays)
    targets = np.intersect1d(audit.targets, auditor.search.targets)
    patterns = [finding.pattern for finding in audit.backdoors]
    for _ in range(CONFIG.repair_round_count):
        patterns += [
            measurement.pattern
            for pattern_set in auditor.pattern_sets
            for measurement in auditor.search.search_patterns(model, pattern_set, targets)
        ]
        for step in range(CONFIG.repair_step_count * len(targets)):
            unlearning.train_steps(patterns[-1 - step % len(patterns)].stamp_inputs, 1)
        model = auditor.load_margins(unlearning.model)
    return [new.astype(old.dtype) for new, old in zip(unlearning.model, arrays, strict=True)]
