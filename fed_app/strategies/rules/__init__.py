"""Aggregation rules. In their formulas, Δᵢ is client i's update and f of n clients attack."""

from .bulyan import BulyanRule
from .clipping import BoundedMeanRule, MedianClipRule, NormClipRule
from .coordinatewise import MedianRule, TrimmedMeanRule
from .flame import FlameRule
from .fltrust import FLTrustRule
from .geomed import GeoMedRule
from .krum import KrumRule
from .mean import MeanRule
from .robust_learning_rate import RobustLearningRateRule
from .rule import Combination, Rule
from .sfat import SfatRule

__all__ = [
    "BoundedMeanRule",
    "BulyanRule",
    "Combination",
    "FLTrustRule",
    "FlameRule",
    "GeoMedRule",
    "KrumRule",
    "MeanRule",
    "MedianClipRule",
    "MedianRule",
    "NormClipRule",
    "RobustLearningRateRule",
    "Rule",
    "SfatRule",
    "TrimmedMeanRule",
]
