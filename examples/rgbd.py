"""Sequences of RGB-D frames, rendered or recorded, and their geometry."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Intrinsics = tuple[float, float, float, float]  # fx, fy, cx, cy in pixels


@dataclass(frozen=True)
class Frame:
    """One view of a scene."""

    image: Tensor  # [1, H, W], grey from 0 to 1
    depth: Tensor  # [H, W] in metres, zero where unknown
    camera_to_world: Tensor | None  # [4, 4] in float64, None without ground truth


@dataclass(frozen=True)
class Recording:
    """Frames from one camera, loaded on demand so that long recordings fit in memory."""

    intrinsics: Intrinsics
    length: int
    load_frame: Callable[[int], Frame]


def pixel_rays(intrinsics: Intrinsics, height: int, width: int) -> Tensor:
    """`[H, W, 3]` in float64: the point that each pixel sees at a depth of one."""
    fx, fy, cx, cy = intrinsics
    x = (torch.arange(width, dtype=torch.float64) - cx) / fx
    y = (torch.arange(height, dtype=torch.float64) - cy) / fy
    x, y = torch.meshgrid(x, y, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)], dim=-1)


def true_motion(source: Frame, target: Frame) -> Tensor | None:
    """The pose that takes source-camera points to the target camera, if it is known."""
    if source.camera_to_world is None or target.camera_to_world is None:
        return None
    return target.camera_to_world.inverse() @ source.camera_to_world


def pose_error(estimate: Tensor, truth: Tensor) -> tuple[float, float]:
    """The distance between two `[4, 4]` poses, in millimetres and degrees."""
    error = truth.cpu().double().inverse() @ estimate.detach().cpu().double()
    rotation = error[:3, :3]
    # The arc cosine of the trace alone would lose small angles to rounding.
    sine = (rotation - rotation.T).norm() / 8**0.5
    cosine = (rotation.trace() - 1) / 2
    return 1000 * error[:3, 3].norm().item(), sine.atan2(cosine).rad2deg().item()
