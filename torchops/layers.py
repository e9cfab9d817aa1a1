"""Darknet's layers that join or rearrange images `[B, C, H, W]`."""

from collections.abc import Sequence

from torch import Tensor, nn

from torchops._library import ops


def shortcut(x: Tensor, source: Tensor, activation: str = "linear") -> Tensor:
    """`activation(x + source)`, in the shape of `x`, adding where the two overlap.

    A larger source is subsampled, and a smaller one is added at every few cells.
    """
    result: Tensor = ops.shortcut.default(x, source, activation)
    return result


def scale_channels(x: Tensor, gate: Tensor, activation: str = "linear") -> Tensor:
    """`activation(x · gate)`, for a gate of shape `[B, C, 1, 1]` or `[B, 1, H, W]`."""
    result: Tensor = ops.scale_channels.default(x, gate, activation)
    return result


def sam(x: Tensor, gate: Tensor, activation: str = "linear") -> Tensor:
    """`activation(x · gate)`, for a gate of the shape of `x`."""
    result: Tensor = ops.sam.default(x, gate, activation)
    return result


def upsample(x: Tensor, stride: int, scale: float = 1.0) -> Tensor:
    """Repeats each cell of `scale · x` as a block; a negative stride sums such blocks instead."""
    result: Tensor = ops.upsample.default(x, stride, scale)
    return result


def reorg(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """YOLOv2's permutation from `[B, C, H, W]` to `[B, C·s², H/s, W/s]`.

    With `reverse` it is the inverse of `reorg3d`, not of itself.
    """
    result: Tensor = ops.reorg.default(x, stride, reverse)
    return result


def reorg3d(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """Space to depth, with the place in the block as the slow index, unlike `pixel_unshuffle`.

    With `reverse` it is Darknet's layer of that name, which does not undo it.
    """
    result: Tensor = ops.reorg3d.default(x, stride, reverse)
    return result


def flatten(x: Tensor) -> Tensor:
    """Copies `[B, C, H, W]` to a contiguous `[B, H·W, C]`."""
    result: Tensor = ops.flatten.default(x)
    return result


def unflatten(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `flatten`. `shape` is `(H, W)`, `(C, H, W)` or `(B, C, H, W)`."""
    result: Tensor = ops.unflatten.default(x, shape)
    return result


class _Activating(nn.Module):
    def __init__(self, activation: str = "linear") -> None:
        super().__init__()
        self.activation = activation

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class Shortcut(_Activating):
    """`shortcut` as a module."""

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        return shortcut(x, source, self.activation)


class ScaleChannels(_Activating):
    """`scale_channels` as a module."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return scale_channels(x, gate, self.activation)


class SAM(_Activating):
    """`sam` as a module."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return sam(x, gate, self.activation)


class Upsample(nn.Module):
    """`upsample` as a module."""

    def __init__(self, stride: int = 2, scale: float = 1.0) -> None:
        super().__init__()
        self.stride = stride
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return upsample(x, self.stride, self.scale)

    def extra_repr(self) -> str:
        return f"stride={self.stride}, scale={self.scale}"


class _Reorganising(nn.Module):
    def __init__(self, stride: int, reverse: bool = False) -> None:
        super().__init__()
        self.stride = stride
        self.reverse = reverse

    def extra_repr(self) -> str:
        return f"stride={self.stride}, reverse={self.reverse}"


class Reorg(_Reorganising):
    """`reorg` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return reorg(x, self.stride, self.reverse)


class Reorg3d(_Reorganising):
    """`reorg3d` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return reorg3d(x, self.stride, self.reverse)
