"""The built-in strategies for the Message API.

The constructors under `TYPE_CHECKING` declare the complete signatures for editors and mypy.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

from .. import backdoor_baselines, builtin_strategies
from ..detectors.backdoor_indicator import IndicatorTrainer
from ..detectors.sides import Variant
from ..output_layer import OutputLayerOption
from ..probe import Probe
from ..probe_samples import Inputs
from ..updates import AnchorFn
from .options import StrategyOptions
from .strategy import DefendedFedAvg


class Mean(builtin_strategies.Mean, DefendedFedAvg):
    __doc__ = builtin_strategies.Mean.__doc__

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[StrategyOptions]) -> None: ...


class LayerAD(builtin_strategies.LayerAD, DefendedFedAvg):
    __doc__ = builtin_strategies.LayerAD.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            probe: Probe | None = ...,
            anchor_fn: AnchorFn | None = ...,
            trusted_clients: Iterable[str | int] = ...,
            false_positive_rate: float = ...,
            adversarial_training: bool = ...,
            output_layer: OutputLayerOption = ...,
            max_norm_ratio: float = ...,
            max_clients: int = ...,
            max_history_bytes: int = ...,
            repair: bool = ...,
            seed: int | None = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class MstAD(builtin_strategies.MstAD, DefendedFedAvg):
    __doc__ = builtin_strategies.MstAD.__doc__

    if TYPE_CHECKING:

        def __init__(
            self, *, variant: Variant = ..., **options: Unpack[StrategyOptions]
        ) -> None: ...


class DensityAD(builtin_strategies.DensityAD, DefendedFedAvg):
    __doc__ = builtin_strategies.DensityAD.__doc__

    if TYPE_CHECKING:

        def __init__(
            self, *, variant: Variant = ..., **options: Unpack[StrategyOptions]
        ) -> None: ...


class FoolsGold(builtin_strategies.FoolsGold, DefendedFedAvg):
    __doc__ = builtin_strategies.FoolsGold.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            confidence: float = ...,
            max_clients: int = ...,
            output_layer: OutputLayerOption = ...,
            use_history: bool = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class GeoMed(builtin_strategies.GeoMed, DefendedFedAvg):
    __doc__ = builtin_strategies.GeoMed.__doc__

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[StrategyOptions]) -> None: ...


class Median(builtin_strategies.Median, DefendedFedAvg):
    __doc__ = builtin_strategies.Median.__doc__

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[StrategyOptions]) -> None: ...


class TrimmedMean(builtin_strategies.TrimmedMean, DefendedFedAvg):
    __doc__ = builtin_strategies.TrimmedMean.__doc__

    if TYPE_CHECKING:

        def __init__(self, *, beta: float = ..., **options: Unpack[StrategyOptions]) -> None: ...


class Krum(builtin_strategies.Krum, DefendedFedAvg):
    __doc__ = builtin_strategies.Krum.__doc__

    def __init__(
        self,
        *,
        num_malicious_clients: int | None = None,
        num_malicious_nodes: int | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            num_malicious_clients=_resolve_synonyms(
                num_malicious_clients=num_malicious_clients, num_malicious_nodes=num_malicious_nodes
            ),
            **options,
        )


class MultiKrum(builtin_strategies.MultiKrum, DefendedFedAvg):
    __doc__ = builtin_strategies.MultiKrum.__doc__

    def __init__(
        self,
        *,
        num_malicious_clients: int | None = None,
        num_clients_to_keep: int | None = None,
        num_malicious_nodes: int | None = None,
        num_nodes_to_select: int | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            num_malicious_clients=_resolve_synonyms(
                num_malicious_clients=num_malicious_clients, num_malicious_nodes=num_malicious_nodes
            ),
            num_clients_to_keep=_resolve_synonyms(
                num_clients_to_keep=num_clients_to_keep, num_nodes_to_select=num_nodes_to_select
            ),
            **options,
        )


class Bulyan(builtin_strategies.Bulyan, DefendedFedAvg):
    __doc__ = builtin_strategies.Bulyan.__doc__

    def __init__(
        self,
        *,
        num_malicious_clients: int | None = None,
        num_malicious_nodes: int | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        super().__init__(
            num_malicious_clients=_resolve_synonyms(
                num_malicious_clients=num_malicious_clients, num_malicious_nodes=num_malicious_nodes
            ),
            **options,
        )


class NormClip(builtin_strategies.NormClip, DefendedFedAvg):
    __doc__ = builtin_strategies.NormClip.__doc__

    if TYPE_CHECKING:

        def __init__(
            self, *, max_norm: float | None = ..., **options: Unpack[StrategyOptions]
        ) -> None: ...


class Flame(builtin_strategies.Flame, DefendedFedAvg):
    __doc__ = builtin_strategies.Flame.__doc__

    if TYPE_CHECKING:

        def __init__(
            self, *, noise: float = ..., seed: int | None = ..., **options: Unpack[StrategyOptions]
        ) -> None: ...


class FLTrust(builtin_strategies.FLTrust, DefendedFedAvg):
    __doc__ = builtin_strategies.FLTrust.__doc__

    if TYPE_CHECKING:

        def __init__(self, *, anchor_fn: AnchorFn, **options: Unpack[StrategyOptions]) -> None: ...


class Sfat(builtin_strategies.Sfat, DefendedFedAvg):
    __doc__ = builtin_strategies.Sfat.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            probe: Probe,
            epsilon: float,
            steps: int = ...,
            step_size: float | None = ...,
            weight_ratio: float = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class AlignIns(backdoor_baselines.AlignIns, DefendedFedAvg):
    __doc__ = backdoor_baselines.AlignIns.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            top_fraction: float = ...,
            direction_threshold: float = ...,
            sign_threshold: float = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class Mars(backdoor_baselines.Mars, DefendedFedAvg):
    __doc__ = backdoor_baselines.Mars.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            top_fraction: float = ...,
            distance_threshold: float = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class DeepSight(backdoor_baselines.DeepSight, DefendedFedAvg):
    __doc__ = backdoor_baselines.DeepSight.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            probe: Probe | None = ...,
            output_layer: OutputLayerOption = ...,
            suspect_fraction: float = ...,
            sample_count: int = ...,
            min_cluster_size: int = ...,
            seed: int | None = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


class RobustLearningRate(backdoor_baselines.RobustLearningRate, DefendedFedAvg):
    __doc__ = backdoor_baselines.RobustLearningRate.__doc__

    if TYPE_CHECKING:

        def __init__(
            self, *, threshold: int | None = ..., **options: Unpack[StrategyOptions]
        ) -> None: ...


class BackdoorIndicator(backdoor_baselines.BackdoorIndicator, DefendedFedAvg):
    __doc__ = backdoor_baselines.BackdoorIndicator.__doc__

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            probe: Probe,
            train_fn: IndicatorTrainer,
            inputs: Inputs | None = ...,
            sample_count: int = ...,
            accuracy_threshold: float = ...,
            epochs: int = ...,
            learning_rate: float = ...,
            distance_weight: float = ...,
            start_round: int = ...,
            seed: int | None = ...,
            **options: Unpack[StrategyOptions],
        ) -> None: ...


def _resolve_synonyms(**values: int | None) -> int | None:
    """Return the value of an option that has different names in the classic and Message APIs."""
    given = [value for value in values.values() if value is not None]
    if len(given) > 1:
        raise TypeError(f"{' and '.join(values)} are the same option: pass only one")
    return given[0] if given else None
