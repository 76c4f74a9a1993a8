"""Robust strategies for Flower's Message API, `flwr.serverapp.strategy`."""

from .builtin_strategies import (
    AlignIns,
    BackdoorIndicator,
    Bulyan,
    DeepSight,
    DensityAD,
    Flame,
    FLTrust,
    FoolsGold,
    GeoMed,
    Krum,
    LayerAD,
    Mars,
    Mean,
    Median,
    MstAD,
    MultiKrum,
    NormClip,
    RobustLearningRate,
    TrimmedMean,
)
from .guarded import Guarded
from .strategy import DefendedFedAvg

__all__ = [
    "AlignIns",
    "BackdoorIndicator",
    "Bulyan",
    "DeepSight",
    "DefendedFedAvg",
    "DensityAD",
    "FLTrust",
    "Flame",
    "FoolsGold",
    "GeoMed",
    "Guarded",
    "Krum",
    "LayerAD",
    "Mars",
    "Mean",
    "Median",
    "MstAD",
    "MultiKrum",
    "NormClip",
    "RobustLearningRate",
    "TrimmedMean",
]
