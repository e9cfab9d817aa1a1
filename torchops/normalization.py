"""Batch norm with a fused activation, and its two halves: moments and an affine map."""

from typing import Any

import torch
from torch import Tensor, nn

from torchops._library import ops


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
    activation: str = "linear",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(x, ...)) + residual`, saving only `x` and the statistics.

    The statistics and parameters may be float32 beside a 16-bit `x`. `momentum` may be a
    0-dimensional tensor.
    """
    overloads = ops.batch_norm_act
    op = overloads.tensor_momentum if isinstance(momentum, Tensor) else overloads.default
    statistics = (running_mean, running_var)
    result: Tensor = op(x, *statistics, weight, bias, training, momentum, eps, activation, residual)
    return result


def channel_moments(x: Tensor, correction: float = 1) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel of `[B, C, ...]`; float32 for a 16-bit `x`."""
    result: tuple[Tensor, Tensor] = ops.channel_moments.default(x, correction)
    return result


def channel_affine(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, activation: str = "linear"
) -> Tensor:
    """`activation(x · scale + bias)`, with a scale and a bias for each channel of `[B, C, ...]`."""
    result: Tensor = ops.channel_affine.default(x, scale, bias, activation)
    return result


# Not a _BatchNorm, which SyncBatchNorm.convert_sync_batchnorm would replace, activation and all.
class BatchNormAct2d(nn.modules.batchnorm._NormBase):
    """`nn.BatchNorm2d`, with its arguments and `state_dict`, followed by an activation."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "linear",
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.dim() != 4:
            raise ValueError(
                f"BatchNormAct2d: expected x of shape [B, C, H, W], but got {list(x.shape)}"
            )
        momentum: Tensor | float = self.momentum or 0.0
        updating = self.training and self.track_running_stats
        if updating and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = self.num_batches_tracked.double().reciprocal()
        running = updating or not self.training
        mean, variance = (self.running_mean, self.running_var) if running else (None, None)
        settings = (self.training or mean is None, momentum, self.eps, self.activation)
        return batch_norm_act(x, mean, variance, self.weight, self.bias, *settings, residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class ChannelAffine(nn.Module):
    """`channel_affine`, with a `weight` that starts at one and a `bias` that starts at zero."""

    def __init__(self, num_features: int, activation: str = "linear", **options: Any) -> None:
        super().__init__()
        self.num_features = num_features
        self.activation = activation
        self.weight = nn.Parameter(torch.ones(num_features, **options))
        self.bias = nn.Parameter(torch.zeros(num_features, **options))

    def forward(self, x: Tensor) -> Tensor:
        return channel_affine(x, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{self.num_features}, activation={self.activation!r}"
