"""Detectors assign each client a trust score. Any detector composes with any rule."""

from .align_ins import AlignInsDetector
from .backdoor_indicator import BackdoorIndicatorDetector
from .deep_sight import DeepSightDetector
from .density_ad import DensityADDetector
from .detector import Detection, Detector
from .flame import FlameDetector
from .fltrust import FLTrustDetector
from .foolsgold import FoolsGoldDetector
from .layer_ad import LayerADDetector
from .mars import MarsDetector
from .mst_ad import MstADDetector

__all__ = [
    "AlignInsDetector",
    "BackdoorIndicatorDetector",
    "DeepSightDetector",
    "DensityADDetector",
    "Detection",
    "Detector",
    "FLTrustDetector",
    "FlameDetector",
    "FoolsGoldDetector",
    "LayerADDetector",
    "MarsDetector",
    "MstADDetector",
]
