"""Published backdoor defenses. The `classic` and `message` packages bind each to a Flower API.

In every constructor, `options` are the keyword arguments of `DefendedFedAvg`.
"""

from typing import Any

from . import detectors, rules
from .defended import Defended
from .defense import Defense
from .detectors.backdoor_indicator import IndicatorTrainer
from .output_layer import OutputLayerOption
from .probe import Probe
from .probe_samples import Inputs


class AlignIns(Defended):
    """`AlignInsDetector`, then the mean of the accepted updates, clipped to their median norm.

    Args:
        top_fraction: The fraction of an update's largest coordinates that the sign score counts.
        direction_threshold: The paper's λ_c, in standard deviations.
        sign_threshold: The paper's λ_s, in standard deviations.
    """

    def __init__(
        self,
        *,
        top_fraction: float = 0.3,
        direction_threshold: float = 1.0,
        sign_threshold: float = 1.0,
        **options: Any,
    ) -> None:
        detector = detectors.AlignInsDetector(
            top_fraction=top_fraction,
            direction_threshold=direction_threshold,
            sign_threshold=sign_threshold,
        )
        super().__init__(Defense(detector, rules.MedianClipRule()), **options)


class Mars(Defended):
    """`MarsDetector`, then the unweighted mean of the accepted updates.

    Args:
        top_fraction: κ, the fraction of each layer's channels that is compared.
        distance_threshold: ε, the cluster distance up to which no client is excluded.
    """

    def __init__(
        self, *, top_fraction: float = 0.05, distance_threshold: float = 0.03, **options: Any
    ) -> None:
        detector = detectors.MarsDetector(
            top_fraction=top_fraction, distance_threshold=distance_threshold
        )
        super().__init__(Defense(detector, rules.MeanRule(by_examples=False)), **options)


class DeepSight(Defended):
    """`DeepSightDetector`, then the mean of the accepted updates, clipped to the median norm.

    Args:
        probe: Evaluates models on noise with the shape and range of its inputs.
        output_layer: As for `LayerAD`.
        suspect_fraction: τ, the fraction of suspects that excludes a cluster.
        sample_count: The size of each of the three sets of noise inputs.
        min_cluster_size: HDBSCAN's minimum cluster size.
        seed: The seed of all random numbers. Default: generated from OS entropy.
    """

    def __init__(
        self,
        *,
        probe: Probe | None = None,
        output_layer: OutputLayerOption = None,
        suspect_fraction: float = 1 / 3,
        sample_count: int = 20_000,
        min_cluster_size: int = 5,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        detector = detectors.DeepSightDetector(
            probe=probe,
            output_layer=output_layer,
            suspect_fraction=suspect_fraction,
            sample_count=sample_count,
            min_cluster_size=min_cluster_size,
            seed=seed,
        )
        super().__init__(Defense(detector, rules.MedianClipRule(includes_excluded=True)), **options)


class RobustLearningRate(Defended):
    """`RobustLearningRateRule`: the weighted mean, negated where the clients' signs disagree.

    Args:
        threshold: θ. Default: 8, limited to between 20% and 40% of the round's clients.
    """

    def __init__(self, *, threshold: int | None = None, **options: Any) -> None:
        super().__init__(Defense(rule=rules.RobustLearningRateRule(threshold=threshold)), **options)


class BackdoorIndicator(Defended):
    """`BackdoorIndicatorDetector`, then the unweighted mean of the accepted updates.

    Args:
        probe: Evaluates models. Its samples give only the shape and range of inputs and labels.
        train_fn: `(arrays, IndicatorTask) -> arrays`, called before each broadcast.
        inputs: Out-of-distribution inputs, secret from clients. Default: uniform noise.
        sample_count: The maximum number of inputs in the indicator task.
        accuracy_threshold: The accuracy on one class of the task that excludes a client.
        epochs: The maximum number of epochs of `train_fn`.
        learning_rate: The initial learning rate of `train_fn`.
        distance_weight: The weight of the distance from the global model in the task's loss.
        start_round: The first round with an indicator task.
        seed: The seed of all random numbers. Default: generated from OS entropy.
    """

    def __init__(
        self,
        *,
        probe: Probe,
        train_fn: IndicatorTrainer,
        inputs: Inputs | None = None,
        sample_count: int = 800,
        accuracy_threshold: float = 0.95,
        epochs: int = 200,
        learning_rate: float = 0.005,
        distance_weight: float = 0.05,
        start_round: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        detector = detectors.BackdoorIndicatorDetector(
            probe=probe,
            train_fn=train_fn,
            inputs=inputs,
            sample_count=sample_count,
            accuracy_threshold=accuracy_threshold,
            epochs=epochs,
            learning_rate=learning_rate,
            distance_weight=distance_weight,
            start_round=start_round,
            seed=seed,
        )
        super().__init__(Defense(detector, rules.MeanRule(by_examples=False)), **options)
