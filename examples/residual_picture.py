"""Draws how well a pose explains a pair of frames."""

from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from rgbd import Frame, Intrinsics, pixel_rays
from torch import Tensor

from torchops import sample_with_gradient

COLOUR_RANGE = 0.25


def save_residual_picture(
    path: Path,
    source: Frame,
    target: Frame,
    intrinsics: Intrinsics,
    pose: Tensor,
) -> None:
    """The source beside its residuals at the identity and at `pose`."""
    figure = Figure(figsize=(13, 3.7), layout="constrained")
    panels = figure.subplots(1, 3)
    panels[0].imshow(source.image[0], cmap="gray", vmin=0, vmax=1)
    panels[0].set_title("Source frame")
    colours = colormaps["RdBu_r"].with_extremes(bad="0.55")
    for panel, (name, motion) in zip(
        panels[1:], [("Before", torch.eye(4)), ("After", pose)], strict=True
    ):
        residual = _residual(source, target, intrinsics, motion)
        drawn = panel.imshow(residual, cmap=colours, vmin=-COLOUR_RANGE, vmax=COLOUR_RANGE)
        panel.set_title(f"{name} alignment: mean |residual| {residual.abs().nanmean():.4f}")
    for panel in panels:
        panel.set_axis_off()
    figure.colorbar(drawn, ax=panels, shrink=0.85, label="source - warped target")
    figure.supxlabel("Grey residuals: no depth, or outside the target frame", fontsize="small")
    figure.savefig(path, dpi=110)


def _residual(source: Frame, target: Frame, intrinsics: Intrinsics, pose: Tensor) -> Tensor:
    """`[H, W]`, and NaN where the target does not show the source's pixel."""
    points = pixel_rays(intrinsics, *source.depth.shape).float() * source.depth.unsqueeze(-1)
    points = points.flatten(0, 1) @ pose[:3, :3].T + pose[:3, 3]
    focal, centre = torch.tensor(intrinsics).split(2)
    pixels = points[:, :2] / points[:, 2:] * focal + centre
    values, _, inside = sample_with_gradient(target.image[None], pixels[None])
    shown = (inside[0] & (points[:, 2] > 0)).view_as(source.depth) & (source.depth > 0)
    return (source.image[0] - values.view_as(source.depth)).masked_fill(~shown, torch.nan)
