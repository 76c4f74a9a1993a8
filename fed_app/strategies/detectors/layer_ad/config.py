"""The hand-set numbers of LayerAD's decisions. The two spike signals also have cost limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerADConfig:
    """LayerAD's hand-set numbers. `decision_rule.json` is fitted for these values.

    Attributes:
        edge_smoothing: The weight of an edge's previous value.
        cut_start_count: The number of clients from whose edges the cut search starts.
        cut_refinement_count: The number of 2-means iterations from each start.
        sample_count: The server samples on which each model is evaluated in a round.
        min_spread: The smallest unit of a change in log-odds.
        covariance_shrinkage: The ridge term of the whitening, in mean eigenvalues.
        trigger_share: The share of an input's values that a sparse trigger sets.
        min_trigger_size: The least number of values that a sparse trigger sets.
        noise_share: The share of values that noise sets to a bound, and the search's start.
        search_sample_count: The samples on which a trigger is optimized.
        test_sample_count: The other samples, on which it is scored.
        search_step_count: The Frank-Wolfe steps of a trigger search.
        max_search_count: The most clients whose models are searched in a round.
        shared_trigger_count: The new triggers that are scored on every client, and those stored.
        typicality_penalty: The score subtracted per standard deviation by which a trigger
            resembles its target class.
        evidence_decay: The factor by which a client's and a trigger's evidence shrinks per round.
        evidence_threshold: The evidence from which a client's update is omitted.
        side_rate_factor: The multiple of `false_positive_rate` whose drift applies to the mean
            ratio of a well-separated side.
        side_test_significance: The significance of a cut from which its sides are tested.
        side_test_ratio: How closely a side must match a renaming or a reversal of the other, and
            an update the effect of adversarial training.
        feature_limit: The bound on a standardized statistic, after arcsinh.
        chance_separation: a and b in a + b / (n − 3), which the best cut of n honest clients
            rarely exceeds.
    """

    edge_smoothing: float = 0.5
    cut_start_count: int = 24
    cut_refinement_count: int = 4
    sample_count: int = 128
    min_spread: float = 2.0
    covariance_shrinkage: float = 0.1
    trigger_share: float = 0.015
    min_trigger_size: int = 4
    noise_share: float = 0.25
    search_sample_count: int = 8
    test_sample_count: int = 24
    search_step_count: int = 6
    max_search_count: int = 64
    shared_trigger_count: int = 3
    typicality_penalty: float = 3.0
    evidence_decay: float = 0.85
    evidence_threshold: float = 0.5
    side_rate_factor: float = 4.0
    side_test_significance: float = 0.75
    side_test_ratio: float = 0.8
    feature_limit: float = 4.0
    chance_separation: tuple[float, float] = (5.3, 16.0)


CONFIG = LayerADConfig()
