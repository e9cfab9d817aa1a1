"""Dense alignment of RGB-D frames, as a differentiable layer."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchops.gauss_newton import (
    equation_construction,
    sample_with_gradient,
    se3_exp,
    solve_damped,
)

__all__ = ["AlignmentResult", "DenseAlignment"]

_NEAR_PLANE = 1e-3  # metres; the target camera does not see what is closer than this


class AlignmentResult(NamedTuple):
    """What `DenseAlignment` finds for each of B pairs.

    Attributes:
        pose: `[B, 4, 4]`, takes points of the source camera to the target camera.
        coefficients: `[B, 0]`, the parameters solved for beside the pose.
        cost: `[B]`, the weighted mean robust loss at `pose`, on the finest level. Small residuals
            count as their mean square over the channels.
        ok: `[B]`, false where the data do not determine all six degrees of freedom. Such a pair
            keeps its initial pose and has a cost of zero.
    """

    pose: Tensor
    coefficients: Tensor
    cost: Tensor
    ok: Tensor


class _RobustLoss(NamedTuple):
    """A loss of the squared residual, in units of the robust scale, and its derivative."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


# Huber clamps before the root, whose derivative at a residual of zero would be infinite.
_ROBUST_LOSSES: dict[str | None, _RobustLoss] = {
    "huber": _RobustLoss(
        lambda square: torch.where(square > 1, 2 * square.clamp_min(1).sqrt() - 1, square),
        lambda square: square.clamp_min(1).rsqrt(),
    ),
    "cauchy": _RobustLoss(torch.log1p, lambda square: (1 + square).reciprocal()),
    None: _RobustLoss(lambda square: square, torch.ones_like),
}


class _Level(NamedTuple):
    """What stays the same through the iterations on one level, with N source pixels."""

    points: Tensor  # [B, 3, N], in the source camera
    reference: Tensor  # [B, N, C], the source's features
    weight: Tensor  # [B, N]
    target: Tensor  # [B, C, h, w]
    camera: Tensor  # [B, 3, 4] in float64, from camera points to homogeneous pixels


class _Linearisation(NamedTuple):
    """The normal equations at one pose, and the residuals that they came from."""

    left: Tensor  # [B, 6, 6]
    right: Tensor  # [B, 6, 1]
    residual: Tensor  # [B, N, C]
    square: Tensor  # [B, N], the mean over the channels in units of the robust scale
    weight: Tensor  # [B, N], zero where the target does not see the point


class DenseAlignment(nn.Module):
    """Finds the camera motion that warps `target` onto `source`, from coarse to fine.

    Every iteration takes one Levenberg-Marquardt step, and none is rejected or skipped: the layer
    is differentiable through all of them and never waits for the device.

    Args:
        levels: the number of pyramid levels, each half the size of the one before.
        iterations: steps on each level, or one count per level, finest first.
        robust: `"huber"`, `"cauchy"`, or None for least squares.
        robust_scale: the residual (root mean square over the channels) at which the robust loss
            starts to discount a pixel.
        damping: a number; or a module that maps the mean absolute residuals `[B, C]` to a
            non-negative `[B]`, `[B, 1]` or `[B, 6]`; or an `nn.ModuleList` with one such module per
            level, finest first.
    """

    def __init__(
        self,
        levels: int = 4,
        iterations: int | Sequence[int] = 20,
        robust: str | None = "huber",
        robust_scale: float = 0.03,
        damping: float | nn.Module = 1e-4,
    ) -> None:
        super().__init__()
        _check_settings(levels, iterations, robust, robust_scale, damping)
        self.levels = levels
        self.iterations = (iterations,) * levels if isinstance(iterations, int) else (*iterations,)
        self.robust = robust
        self.robust_scale = robust_scale
        self.damping = damping

    def forward(
        self,
        source: Tensor | Sequence[Tensor],
        target: Tensor | Sequence[Tensor],
        depth: Tensor,
        intrinsics: Tensor,
        initial_pose: Tensor | None = None,
        weight: Tensor | Sequence[Tensor] | None = None,
    ) -> AlignmentResult:
        """Aligns B pairs of frames.

        Args:
            source: `[B, C, H, W]` images from 0 to 1, or features; or a list with one tensor per
                level, finest first, each `[H, W]` divided by a power of two. Pixels that are not
                finite are left out.
            target: shaped like `source`. A pair whose target is not all finite fails.
            depth: `[B, H, W]`, the source's depth in metres; unknown where not positive and finite.
            intrinsics: `[B, 4]`: fx, fy, cx, cy in pixels of `depth`, with centres at integers.
            initial_pose: `[B, 4, 4]`; the identity by default.
            weight: `[B, H, W]` confidences or a mask for the source's pixels, or a list with one
                `[B, h, w]` per level.

        Returns:
            The result in float64 if the images or `depth` are, and otherwise in float32.
        """
        _check_geometry(depth, intrinsics, initial_pose)
        _check_images(source, target, depth, self.levels)
        target, target_is_finite = _made_finite(target)
        pyramid = _build_pyramid(source, target, depth, intrinsics, weight, self.levels)
        dtype = pyramid[0].points.dtype

        # Poses are multiplied in float64, which neither autocast nor TF32 lowers.
        if initial_pose is None:
            start = torch.eye(4, dtype=torch.float64, device=depth.device)
            start = start.expand(depth.shape[0], 4, 4)
        else:
            start = initial_pose.double()

        pose = start
        for index in reversed(range(self.levels)):
            for _ in range(self.iterations[index]):
                system = self._linearise(pyramid[index], pose)
                step, _ = solve_damped(system.left, system.right, self._damping_for(system, index))
                pose = pose @ se3_exp(step.squeeze(-1).double())

        # Damping makes even an all-zero system solvable, so the verdict is taken without it.
        system = self._linearise(pyramid[0], pose)
        _, ok = solve_damped(system.left.detach(), system.right.detach())
        ok = ok & target_is_finite
        loss = _ROBUST_LOSSES[self.robust].value(system.square) * self.robust_scale**2
        cost = _weighted_mean(loss.unsqueeze(-1), system.weight).squeeze(-1)
        return AlignmentResult(
            pose=torch.where(ok[:, None, None], pose, start).to(dtype),
            coefficients=cost.new_zeros(depth.shape[0], 0),
            cost=cost.masked_fill(~ok, 0),
            ok=ok,
        )

    def extra_repr(self) -> str:
        settings = (
            f"levels={self.levels}, iterations={self.iterations}, robust={self.robust!r}, "
            f"robust_scale={self.robust_scale}"
        )
        if isinstance(self.damping, nn.Module):
            return settings
        return f"{settings}, damping={self.damping}"

    def _linearise(self, level: _Level, pose: Tensor) -> _Linearisation:
        pixels, jacobian, in_front = _project(level.points, level.camera @ pose)
        values, gradient, inside = sample_with_gradient(level.target, pixels)
        residual = level.reference - values
        square = residual.square().mean(-1) / self.robust_scale**2
        weight = level.weight * (inside & in_front)
        robust_weight = weight * _ROBUST_LOSSES[self.robust].slope(square)
        left, right = equation_construction(jacobian, gradient, residual, robust_weight)
        return _Linearisation(left, right, residual, square, weight)

    def _damping_for(self, system: _Linearisation, level_index: int) -> float | Tensor:
        if not isinstance(self.damping, nn.Module):
            return self.damping
        module = self.damping
        if isinstance(module, nn.ModuleList):
            module = module[level_index]
        mean_residual = _weighted_mean(system.residual.abs(), system.weight)
        # A model converted with .half() or .double() takes its damping module along.
        parameter = next(module.parameters(), mean_residual)
        damping: Tensor = module(mean_residual.to(parameter.dtype))
        batch = mean_residual.shape[0]
        if damping.shape not in ((batch,), (batch, 1), (batch, 6)):
            raise ValueError(
                f"DenseAlignment: the damping module must return [{batch}], [{batch}, 1] or "
                f"[{batch}, 6], got {list(damping.shape)}"
            )
        return (damping.squeeze(1) if damping.dim() == 2 else damping).to(system.left.dtype)


def _made_finite(images: Tensor | Sequence[Tensor]) -> tuple[Tensor | list[Tensor], Tensor]:
    """The images with zeros for NaN and infinity, which would reach the gradients of parameters
    that the pairs share; and which pairs had none."""
    finite = [image.isfinite() for image in _as_list(images)]
    cleaned = [image.where(mask, 0) for image, mask in zip(_as_list(images), finite, strict=True)]
    whole = torch.stack([mask.flatten(1).all(1) for mask in finite]).all(0)
    return cleaned[0] if isinstance(images, Tensor) else cleaned, whole


def _project(points: Tensor, projection: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Projects `[B, 3, N]` points by `[B, 3, 4]` matrices.

    Returns their pixels `[B, N, 2]`, the pixels' Jacobian `[B, N, 2, 6]` for a twist applied to the
    points, and which of the points are in front of the camera.
    """
    # Products are spelled out because autocast and TF32 would lower a matmul.
    projection = projection.to(points.dtype).unsqueeze(-1)
    homogeneous = projection[:, :, 3]
    for axis in range(3):
        homogeneous = torch.addcmul(homogeneous, projection[:, :, axis], points[:, axis, None])
    distance = homogeneous[:, 2:]
    # Moving hidden points to infinity zeroes their pixels and Jacobians, and the gradients of both.
    inverse_distance = F.threshold(distance, _NEAR_PLANE, math.inf).reciprocal()
    pixels = homogeneous[:, :2] * inverse_distance

    by_translation = inverse_distance.unsqueeze(1) * torch.addcmul(
        projection[:, :2, :3], pixels.unsqueeze(2), projection[:, 2:, :3], value=-1
    )
    by_rotation = torch.linalg.cross(points.unsqueeze(1), by_translation, dim=2)
    jacobian = torch.cat([by_translation, by_rotation], dim=2)
    return pixels.transpose(1, 2), jacobian.permute(0, 3, 1, 2), distance[:, 0] > _NEAR_PLANE


def _weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """The mean of `[B, N, C]` over N, or zero where all of the `[B, N]` weights are."""
    total = weight.sum(1, keepdim=True)
    return (values * weight.unsqueeze(-1)).sum(1) / total.masked_fill(total == 0, 1)


def _build_pyramid(
    source: Tensor | Sequence[Tensor],
    target: Tensor | Sequence[Tensor],
    depth: Tensor,
    intrinsics: Tensor,
    weight: Tensor | Sequence[Tensor] | None,
    levels: int,
) -> list[_Level]:
    """Prepares every level, finest first."""
    given = [depth, *_as_list(source), *_as_list(target)]
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in given) else torch.float32
    sources = _image_pyramid(source, levels, dtype)
    targets = _image_pyramid(target, levels, dtype)
    _check_weight(weight, depth, sources)

    unknown = ~(depth.isfinite() & (depth > 0))
    known = (~unknown).to(dtype)
    confidence = weight.to(dtype).masked_fill(unknown, 0) if isinstance(weight, Tensor) else known
    maps = torch.stack([known, depth.to(dtype).masked_fill(unknown, 0), confidence], dim=1)

    pyramid = []
    for index, (level_source, level_target) in enumerate(zip(sources, targets, strict=True)):
        stride = _stride_of(level_source, depth, index)
        height, width = level_source.shape[2:]
        pooled = F.avg_pool2d(maps, stride, ceil_mode=True)[:, :, :height, :width]
        known_share, depth_share, level_weight = pooled.unbind(1)
        empty = known_share == 0
        if weight is not None and not isinstance(weight, Tensor):
            level_weight = known_share * weight[index].to(dtype).masked_fill(empty, 0)
        # A pixel with no depth gets no weight, and a made-up depth that keeps its Jacobian finite.
        level_depth = (depth_share / known_share.masked_fill(empty, 1)).masked_fill(empty, 1)
        pyramid.append(
            _build_level(level_source, level_target, level_depth, level_weight, intrinsics, stride)
        )
    return pyramid


def _image_pyramid(
    images: Tensor | Sequence[Tensor], levels: int, dtype: torch.dtype
) -> list[Tensor]:
    pyramid = [image.to(dtype) for image in _as_list(images)]
    while len(pyramid) < levels:
        pyramid.append(F.avg_pool2d(pyramid[-1], 2))
    return pyramid


def _build_level(
    source: Tensor, target: Tensor, depth: Tensor, weight: Tensor, intrinsics: Tensor, stride: int
) -> _Level:
    focal = intrinsics[:, :2].double() / stride
    centre = (intrinsics[:, 2:].double() + 0.5) / stride - 0.5
    (fx, fy), (cx, cy) = focal.unbind(1), centre.unbind(1)
    zero, one = torch.zeros_like(fx), torch.ones_like(fx)
    camera = torch.stack([fx, zero, cx, zero, zero, fy, cy, zero, zero, zero, one, zero], dim=1)

    columns = torch.arange(depth.shape[2], device=depth.device)
    rows = torch.arange(depth.shape[1], device=depth.device)
    ray_x = ((columns - cx[:, None]) / fx[:, None]).to(depth.dtype)
    ray_y = ((rows - cy[:, None]) / fy[:, None]).to(depth.dtype)
    points = torch.stack([ray_x[:, None] * depth, ray_y[:, :, None] * depth, depth], dim=1)

    reference = source.flatten(2).transpose(1, 2).contiguous()
    unusable = ~reference.isfinite().all(-1)
    return _Level(
        points=points.flatten(2),
        reference=reference.masked_fill(unusable.unsqueeze(-1), 0),
        weight=weight.flatten(1).masked_fill(unusable, 0),
        target=target.movedim(1, -1).contiguous().movedim(-1, 1),
        camera=camera.view(-1, 3, 4),
    )


def _stride_of(image: Tensor, depth: Tensor, index: int) -> int:
    """The power of two that, rounding either way, shrinks `depth` to the size of `image`."""
    (height, width), (full_height, full_width) = image.shape[2:], depth.shape[1:]
    stride = 1
    while stride <= full_height and stride <= full_width:
        if (height - 1) * stride < full_height < (height + 1) * stride and (
            (width - 1) * stride < full_width < (width + 1) * stride
        ):
            return stride
        stride *= 2
    raise ValueError(
        f"DenseAlignment: the size of source[{index}] must be that of depth, "
        f"{[full_height, full_width]}, divided by a power of two, got {[height, width]}"
    )


def _as_list(images: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [images] if isinstance(images, Tensor) else list(images)


def _check_settings(
    levels: int,
    iterations: int | Sequence[int],
    robust: str | None,
    robust_scale: float,
    damping: float | nn.Module,
) -> None:
    if not isinstance(levels, int) or levels < 1:
        raise ValueError(f"DenseAlignment: levels must be a positive integer, got {levels!r}")
    counts = iterations if isinstance(iterations, Sequence) else [iterations] * levels
    if len(counts) != levels or not all(isinstance(n, int) and n >= 0 for n in counts):
        raise ValueError(
            f"DenseAlignment: iterations must be a non-negative integer, or one for each of the "
            f"{levels} levels, got {iterations!r}"
        )
    if robust not in _ROBUST_LOSSES:
        raise ValueError(
            f"DenseAlignment: robust must be one of {list(_ROBUST_LOSSES)}, got {robust!r}"
        )
    if not isinstance(robust_scale, int | float) or not 0 < robust_scale < math.inf:
        raise ValueError(
            f"DenseAlignment: robust_scale must be a positive number, got {robust_scale!r}"
        )
    if isinstance(damping, nn.ModuleList) and len(damping) != levels:
        raise ValueError(
            f"DenseAlignment: damping must hold one module for each of the {levels} levels, "
            f"got {len(damping)}"
        )
    is_number = isinstance(damping, int | float) and 0 <= damping < math.inf
    if not is_number and not isinstance(damping, nn.Module):
        raise ValueError(
            f"DenseAlignment: damping must be a non-negative number or a module, got {damping!r}"
        )


def _check_tensor(
    name: str,
    tensor: object,
    shape: Sequence[int | str],
    depth: Tensor,
    allow_bool: bool = False,
) -> None:
    """Checks one argument. A letter in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"DenseAlignment: {name} must be a tensor, got {type(tensor).__name__}")
    if not tensor.is_floating_point() and not (allow_bool and tensor.dtype == torch.bool):
        kinds = "floating point or bool" if allow_bool else "floating point"
        raise TypeError(f"DenseAlignment: {name} must be {kinds}, got {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(
            f"DenseAlignment: {name} must have shape [{', '.join(map(str, shape))}], "
            f"got {list(tensor.shape)}"
        )
    if tensor.device != depth.device:
        raise ValueError(
            f"DenseAlignment: {name} must be on depth's device, {depth.device}, got {tensor.device}"
        )


def _check_list(name: str, tensors: object, levels: int) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(
            f"DenseAlignment: {name} must be a tensor or a list of tensors, "
            f"got {type(tensors).__name__}"
        )
    if len(tensors) != levels:
        raise ValueError(
            f"DenseAlignment: {name} must hold one tensor for each of the {levels} levels, "
            f"got {len(tensors)}"
        )


def _check_geometry(depth: Tensor, intrinsics: Tensor, initial_pose: Tensor | None) -> None:
    _check_tensor("depth", depth, ("B", "H", "W"), depth)
    _check_tensor("intrinsics", intrinsics, (depth.shape[0], 4), depth)
    if initial_pose is not None:
        _check_tensor("initial_pose", initial_pose, (depth.shape[0], 4, 4), depth)


def _check_images(
    source: Tensor | Sequence[Tensor], target: Tensor | Sequence[Tensor], depth: Tensor, levels: int
) -> None:
    batch, height, width = depth.shape
    if isinstance(source, Tensor):
        _check_tensor("source", source, (batch, "C", height, width), depth)
        _check_tensor("target", target, source.shape, depth)
        if height < 2**levels or width < 2**levels:
            raise ValueError(
                f"DenseAlignment: levels={levels} needs a source of at least {2**levels} pixels a "
                f"side, got {[height, width]}"
            )
        return
    _check_list("source", source, levels)
    if isinstance(target, Tensor):
        raise TypeError("DenseAlignment: target must be a list when source is, got a tensor")
    _check_list("target", target, levels)
    for index in range(levels):
        _check_tensor(f"source[{index}]", source[index], (batch, "C", "h", "w"), depth)
        _check_tensor(f"target[{index}]", target[index], source[index].shape, depth)
        if index > 0 and source[index].shape[3] > source[index - 1].shape[3]:
            raise ValueError(
                f"DenseAlignment: source must list its levels finest first, got the sizes "
                f"{[list(image.shape[2:]) for image in source]}"
            )


def _check_weight(
    weight: Tensor | Sequence[Tensor] | None, depth: Tensor, sources: list[Tensor]
) -> None:
    if isinstance(weight, Tensor):
        _check_tensor("weight", weight, depth.shape, depth, allow_bool=True)
    elif weight is not None:
        _check_list("weight", weight, len(sources))
        for index, source in enumerate(sources):
            shape = (depth.shape[0], *source.shape[2:])
            _check_tensor(f"weight[{index}]", weight[index], shape, depth, allow_bool=True)
