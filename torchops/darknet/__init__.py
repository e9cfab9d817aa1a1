"""Runs and trains networks from Darknet's `.cfg` and `.weights` files."""

from torchops.darknet.boxes import Detections
from torchops.darknet.model import Darknet, load

__all__ = ["Darknet", "Detections", "load"]
