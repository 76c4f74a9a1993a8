"""LayerAD's signals. Each module has one, with its formula and its requirement."""

from .anchor_correlation import AnchorCorrelation
from .class_bias import ClassBias
from .graph_cluster import GraphCluster
from .peer_spike import PeerSpike
from .sample_fit import SampleFit
from .signal import Requirement, RoundContext, Signal
from .sparse_trigger import SparseTrigger
from .update_norm import UpdateNorm
from .weight_growth import WeightGrowth
from .whitened_spike import WhitenedSpike

__all__ = ["SIGNAL_CLASSES", "Requirement", "RoundContext", "Signal"]

SIGNAL_CLASSES: tuple[type[Signal], ...] = (
    GraphCluster,
    UpdateNorm,
    WeightGrowth,
    ClassBias,
    AnchorCorrelation,
    SampleFit,
    WhitenedSpike,
    SparseTrigger,
    PeerSpike,
)
