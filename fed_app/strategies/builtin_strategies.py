"""The built-in defenses. The `classic` and `message` packages bind each to a Flower API.

In every constructor, `options` are the keyword arguments of `DefendedFedAvg`.
"""

from collections.abc import Iterable
from typing import Any

from . import detectors, rules
from .defended import Defended
from .defense import Defense
from .detectors.layer_ad.detector import DEFAULT_FALSE_POSITIVE_RATE, DEFAULT_MAX_CLIENTS
from .detectors.sides import Variant
from .output_layer import OutputLayerOption
from .probe import Probe
from .rollback import DEFAULT_HISTORY_BYTES, Rollback
from .updates import AnchorFn


class Mean(Defended):
    """FedAvg with reply validation, which rejects malformed replies but not poisoned updates."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Defense(), **options)


class LayerAD(Defended):
    """The default defense: `LayerADDetector`, `BoundedMeanRule` and `Rollback`.

    Args:
        probe: Clean server samples, for the signals that run the clients' models.
        anchor_fn: Computes the server's update, which identifies the honest cluster.
        trusted_clients: Ids of clients that identify the honest cluster and are never excluded.
        false_positive_rate: The share of honest updates that may be omitted, as calibrated on the
            tuning cases. A higher rate detects weaker attacks.
        adversarial_training: Whether honest clients may train adversarially. With input gradients
            from `probe`, such updates are compared with standard ones by the signals of a backdoor
            only, and with each other by all signals. A rollback is clipped to the median norm.
        output_layer: The name or index of the weight matrix with one row or column per class,
            or False to skip the class-bias signal. Default: inferred.
        max_norm_ratio: The bound on an update's norm, as a multiple of the median norm.
        max_clients: The number of most recently seen clients whose history is stored.
        max_history_bytes: The memory for clients' contributions. 0 disables the rollback.
        repair: Whether to unlearn a trigger that the global model has learned from attackers.
        seed: The seed of all random numbers. Default: generated from OS entropy.
    """

    def __init__(
        self,
        *,
        probe: Probe | None = None,
        anchor_fn: AnchorFn | None = None,
        trusted_clients: Iterable[str | int] = (),
        false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
        adversarial_training: bool = False,
        output_layer: OutputLayerOption = None,
        max_norm_ratio: float = 3.0,
        max_clients: int = DEFAULT_MAX_CLIENTS,
        max_history_bytes: int = DEFAULT_HISTORY_BYTES,
        repair: bool = True,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        detector = detectors.LayerADDetector(
            probe=probe,
            anchor_fn=anchor_fn,
            trusted_clients=trusted_clients,
            false_positive_rate=false_positive_rate,
            adversarial_training=adversarial_training,
            output_layer=output_layer,
            max_clients=max_clients,
            seed=seed,
        )
        rule = rules.BoundedMeanRule(max_norm_ratio=max_norm_ratio)
        rollback = Rollback(
            rule, probe=probe, max_bytes=max_history_bytes, always_clip=adversarial_training
        )
        super().__init__(Defense(detector, rule, rollback=rollback, repair=repair), **options)


class MstAD(Defended):
    """Applies `MstADDetector`, then computes the mean of the accepted updates.

    Args:
        variant: "paper" for the printed algorithm and a weighted mean, or "author" for the first
            author's code and an unweighted mean.
    """

    def __init__(self, *, variant: Variant = "paper", **options: Any) -> None:
        rule = rules.MeanRule(by_examples=variant == "paper")
        super().__init__(Defense(detectors.MstADDetector(variant=variant), rule), **options)


class DensityAD(Defended):
    """Applies `DensityADDetector`, then computes the mean of the accepted updates.

    Args:
        variant: "paper" for the printed algorithm and a weighted mean, or "author" for the first
            author's code and an unweighted mean.
    """

    def __init__(self, *, variant: Variant = "paper", **options: Any) -> None:
        rule = rules.MeanRule(by_examples=variant == "paper")
        super().__init__(Defense(detectors.DensityADDetector(variant=variant), rule), **options)


class FoolsGold(Defended):
    """The mean, weighted only by the learning rates of `FoolsGoldDetector`.

    Args:
        confidence: κ, the scale of the logit that maps similarity to a learning rate.
        max_clients: The number of most recently seen clients whose history is stored.
        output_layer: The name or index of the weight matrix to compare, or False for the whole
            model. Default: the inferred output layer, or the whole model if there is none.
        use_history: Whether to compare each client's sum of updates, or only its latest update.
    """

    def __init__(
        self,
        *,
        confidence: float = 1.0,
        max_clients: int = 1000,
        output_layer: OutputLayerOption = None,
        use_history: bool = True,
        **options: Any,
    ) -> None:
        detector = detectors.FoolsGoldDetector(
            confidence=confidence,
            max_clients=max_clients,
            output_layer=output_layer,
            use_history=use_history,
        )
        super().__init__(Defense(detector, rules.MeanRule(by_examples=False)), **options)


class GeoMed(Defended):
    """`GeoMedRule`: the geometric median of the updates."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Defense(rule=rules.GeoMedRule()), **options)


class Median(Defended):
    """`MedianRule`: the coordinate-wise median of the updates."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Defense(rule=rules.MedianRule()), **options)


class TrimmedMean(Defended):
    """`TrimmedMeanRule`: the coordinate-wise trimmed mean of the updates.

    Args:
        beta: The fraction of values removed from each tail, in [0, 0.5).
    """

    def __init__(self, *, beta: float = 0.2, **options: Any) -> None:
        super().__init__(Defense(rule=rules.TrimmedMeanRule(beta=beta)), **options)


class Krum(Defended):
    """`KrumRule`: the update with the lowest Krum score.

    Args:
        num_malicious_clients: f, the tolerated attacker count. Default: the maximum valid f.
    """

    def __init__(self, *, num_malicious_clients: int | None = None, **options: Any) -> None:
        defense = Defense(rule=rules.KrumRule(num_malicious_clients=num_malicious_clients))
        super().__init__(defense, **options)


class MultiKrum(Defended):
    """`KrumRule`: the mean of the updates with the lowest Krum scores.

    Args:
        num_malicious_clients: f, the tolerated attacker count. Default: the maximum valid f.
        num_clients_to_keep: The number of updates to average. Default: n − f.
    """

    def __init__(
        self,
        *,
        num_malicious_clients: int | None = None,
        num_clients_to_keep: int | None = None,
        **options: Any,
    ) -> None:
        defense = Defense(
            rule=rules.KrumRule(
                num_malicious_clients=num_malicious_clients, num_clients_to_keep=num_clients_to_keep
            )
        )
        super().__init__(defense, **options)


class Bulyan(Defended):
    """`BulyanRule`: iterated Krum selection, then a mean around each coordinate's median.

    Args:
        num_malicious_clients: f, the tolerated attacker count. Default: the maximum valid f.
    """

    def __init__(self, *, num_malicious_clients: int | None = None, **options: Any) -> None:
        defense = Defense(rule=rules.BulyanRule(num_malicious_clients=num_malicious_clients))
        super().__init__(defense, **options)


class NormClip(Defended):
    """`NormClipRule`: the weighted mean of norm-clipped updates.

    Args:
        max_norm: The clipping bound. Default: the round's median norm.
    """

    def __init__(self, *, max_norm: float | None = None, **options: Any) -> None:
        super().__init__(Defense(rule=rules.NormClipRule(max_norm=max_norm)), **options)


class Flame(Defended):
    """`FlameDetector` and `FlameRule`: the majority cluster's clipped mean, with noise.

    Args:
        noise: The noise's standard deviation, as a multiple of the clipping bound.
        seed: The seed of all random numbers. Default: generated from OS entropy.
    """

    def __init__(self, *, noise: float = 0.001, seed: int | None = None, **options: Any) -> None:
        defense = Defense(detectors.FlameDetector(), rules.FlameRule(noise=noise, seed=seed))
        super().__init__(defense, **options)


class FLTrust(Defended):
    """Weights updates by cosine similarity to the server's update, and rescales to its norm.

    Args:
        anchor_fn: `(round, arrays) -> arrays`, which trains on the server's samples.
    """

    def __init__(self, *, anchor_fn: AnchorFn, **options: Any) -> None:
        defense = Defense(detectors.FLTrustDetector(anchor_fn), rules.FLTrustRule(anchor_fn))
        super().__init__(defense, **options)


class Sfat(Defended):
    """`SfatRule`: the weighted mean, which favors the model with the lowest adversarial loss.

    Args:
        probe: Clean server samples, with input gradients.
        epsilon: The L∞ radius of the server's PGD, in the units of the probe's inputs.
        steps: The number of PGD steps.
        step_size: The L∞ size of a PGD step. Default: `epsilon` / 4.
        weight_ratio: The multiplier of the weight of the client with the lowest loss.
    """

    def __init__(
        self,
        *,
        probe: Probe,
        epsilon: float,
        steps: int = 10,
        step_size: float | None = None,
        weight_ratio: float = 1.2,
        **options: Any,
    ) -> None:
        rule = rules.SfatRule(
            probe=probe,
            epsilon=epsilon,
            steps=steps,
            step_size=step_size,
            weight_ratio=weight_ratio,
        )
        super().__init__(Defense(rule=rule), **options)
