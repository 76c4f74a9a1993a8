"""Robust strategies for Flower's classic API. For the Message API, see the `message` package.

strategy = LayerAD(fraction_fit=1.0, evaluate_fn=evaluate)  # replaces FedAvg(...)
"""

from .classic.builtin_strategies import (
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
    Sfat,
    TrimmedMean,
)
from .classic.guarded import Guarded
from .classic.strategy import DefendedFedAvg
from .cohorts import CohortRule
from .defense import Defense
from .detectors import Detection, Detector
from .detectors.backdoor_indicator import IndicatorTask, IndicatorTrainer
from .explanation import Explanation
from .probe import Probe
from .rules import Combination, Rule
from .sklearn_models import sklearn_probe
from .updates import AnchorFn, Updates
from .verdict import ClientVerdict, Correlation, Verdict

__all__ = [
    "AlignIns",
    "AnchorFn",
    "BackdoorIndicator",
    "Bulyan",
    "ClientVerdict",
    "CohortRule",
    "Combination",
    "Correlation",
    "DeepSight",
    "DefendedFedAvg",
    "Defense",
    "DensityAD",
    "Detection",
    "Detector",
    "Explanation",
    "FLTrust",
    "Flame",
    "FoolsGold",
    "GeoMed",
    "Guarded",
    "IndicatorTask",
    "IndicatorTrainer",
    "Krum",
    "LayerAD",
    "Mars",
    "Mean",
    "Median",
    "MstAD",
    "MultiKrum",
    "NormClip",
    "Probe",
    "RobustLearningRate",
    "Rule",
    "Sfat",
    "TrimmedMean",
    "Updates",
    "Verdict",
    "sklearn_probe",
]
