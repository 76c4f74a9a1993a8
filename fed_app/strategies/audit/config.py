"""The audit's hand-set numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class AuditConfig:
    """The thresholds are the only calibrated values. Recalibrate them if another one changes."""

    # The score from which a pattern of each kind is a backdoor.
    thresholds: Mapping[str, float] = field(
        default_factory=lambda: {"sparse": 1.5, "periodic": 0.9, "dense": 0.3}
    )
    min_sample_count: int = 100
    max_sample_count: int = 1000

    # The reference model.
    shrinkage: float = 1.0  # λ, in mean eigenvalues of a layer's inputs.
    refit_step_count: int = 200
    refit_learning_rate: float = 0.03
    min_fidelity: float = 0.25  # The share of the margins' variance that it must explain.

    # The sizes of the patterns.
    min_sparse_size: int = 10  # Otherwise LayerAD's `trigger_share` of the input values.
    wave_count: int = 2
    periodic_radius: float = 0.1  # The RMS of the offsets, in ranges of the input values.
    dense_radius: float = 0.15  # The norm, in RMS distances of the samples from their mean.

    # The search. It starts with `*_relaxation` times more values or waves than a pattern has.
    search_step_count: int = 32
    search_batch_size: int = 12
    step_size: float = 0.35
    sparse_relaxation: float = 8.0
    periodic_relaxation: float = 50.0
    test_sample_count: int = 64

    # The repair.
    repair_round_count: int = 3
    repair_step_count: int = 30  # For each round and target.


CONFIG = AuditConfig()
