"""LayerAD, the default detector: a correlation graph finds groups, and evidence convicts them."""

from .detector import LayerADDetector

__all__ = ["LayerADDetector"]
