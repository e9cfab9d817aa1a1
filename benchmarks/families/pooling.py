"""Cases for max pooling in one, two and three dimensions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from benchmarks.case import BF16, F16, F32, Case, Peer, Scale, gain, label, leaf, near_floor, tiny
from benchmarks.results import BACKWARD, FORWARD, GRAD_GRAD, PASSES, SAVED, WITH_BACKWARD

Window = tuple[int, int, int]  # kernel, stride, padding
STEM, HALVING = (3, 2, 1), (2, 2, 0)

# PyTorch's grad-grad is one gather already, so second order is held to the floor too.
AT_FLOOR = near_floor(FORWARD, BACKWARD, WITH_BACKWARD, GRAD_GRAD)
ON_CPU = gain(2, WITH_BACKWARD, over="eager")
SAVES_LITTLE = gain(8, SAVED, over="eager")


def pool(input: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[input.dim() - 3]
    return function(input, kernel, stride, padding)


def pool_by_axes(input: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """Rows, then columns: 2k comparisons in place of k², and the same cell among ties."""
    rows = F.max_pool2d(input, (1, kernel), (1, stride), (0, padding))
    return F.max_pool2d(rows, (kernel, 1), (stride, 1), (padding, 0))


def pool_transposed(input: Tensor, *window: int) -> Tensor:
    """PyTorch's CPU kernel is vectorised for channels-last only, which can repay two copies."""
    return pool(input.movedim(1, -1).contiguous().movedim(-1, 1), *window).contiguous()


def _fitted(scale: Scale, shape: tuple[int, ...]) -> tuple[int, ...]:
    batch, *space = scale.fit(shape[0], *shape[2:], each=shape[1])
    return (batch, shape[1], *space)


def _window_label(window: Window) -> str:
    return "k{}s{}p{}".format(*window)


def pooling(
    scale: Scale,
    shape: tuple[int, ...],
    window: Window,
    dtype: torch.dtype = F32,
    cl: bool = False,
    ties: str = "first",
) -> Case:
    shape, first = _fitted(scale, shape), ties == "first"
    operator, saving = f"max_pool{len(shape) - 2}d", SAVES_LITTLE if first else ()
    ours, peers = getattr(torchops, operator), [Peer("direct", pool)]
    if not cl:
        peers.append(Peer("transposed", pool_transposed, compiled=False, cpu_only=True))
    return Case(
        operator,
        label(shape, dtype, _window_label(window), cl=cl, all=not first),
        lambda: (leaf(*shape, dtype=dtype, channels_last=cl), *window),
        ours if first else partial(ours, ties=ties),
        peers,
        AT_FLOOR + saving,
        ON_CPU + saving,
        PASSES,
        linear=first,
        # The peer follows "first", and even random float32 has a tie in every few million windows.
        tolerance=None if first else 1e-2,
    )


def pyramid(scale: Scale, kernel: int, dtype: torch.dtype = F32, cl: bool = False) -> Case:
    """YOLO's large windows of stride 1, which are bound by comparisons."""
    case = pooling(scale, (64, 512, 19, 19), (kernel, 1, kernel // 2), dtype, cl)
    direct, *others = case.peers
    peers = [replace(direct, compiled=kernel <= 5), Peer("by_axes", pool_by_axes), *others]
    speed = gain(10, FORWARD, WITH_BACKWARD, over="direct") if kernel == 13 else ()
    return replace(case, peers=peers, gpu_targets=speed + SAVES_LITTLE)


def select_by_indices(input: Tensor, output: Tensor, direction: Tensor, *window: int) -> Tensor:
    function = (F.max_pool2d_with_indices, F.max_pool3d_with_indices)[input.dim() - 4]
    index = function(input, *window)[1]
    if input.is_contiguous():
        return direction.flatten(2).gather(2, index.flatten(2)).view_as(index)
    cells = direction.flatten(2).mT.gather(1, index.flatten(2).mT)  # stays channels-last
    return cells.mT.view_as(index)


def grad_grad(
    scale: Scale, shape: tuple[int, ...], window: Window, dtype: torch.dtype = F32, cl: bool = False
) -> Case:
    shape = _fitted(scale, shape)

    def inputs() -> tuple[Tensor | int, ...]:
        input, direction = (leaf(*shape, dtype=dtype, channels_last=cl).detach() for _ in range(2))
        return input, pool(input, *window), direction, *window

    return Case(
        "max_pool_grad_grad",
        label(shape, dtype, _window_label(window), cl=cl),
        inputs,
        torchops.max_pool_grad_grad,
        [Peer("indices", select_by_indices)],
        AT_FLOOR,
        ON_CPU,
        (FORWARD,),
        read_bytes=2 * math.prod(shape) * dtype.itemsize,  # the maxima need not be read
    )


def cases(scale: Scale) -> Iterator[Case]:
    images, videos = (128, 64, 112, 112), (16, 64, 16, 56, 56)
    yield pooling(scale, images, STEM)
    yield pooling(scale, images, STEM, BF16, cl=True)
    yield pooling(scale, images, STEM, cl=True)
    yield pooling(scale, images, STEM, BF16)
    yield pooling(scale, images, HALVING)
    yield pooling(scale, images, HALVING, F16, cl=True)
    yield pooling(scale, images, STEM, ties="all")
    yield pooling(scale, (128, 64, 111, 111), STEM)
    yield pooling(scale, (128, 96, 55, 55), (3, 2, 0), BF16)
    yield pooling(scale, (256, 3, 224, 224), STEM)
    yield pooling(scale, (256, 3, 225, 225), STEM, BF16, cl=True)
    yield pooling(scale, (96, 192, 28, 28), (3, 1, 1))
    yield pooling(scale, (48, 37, 90, 130), (4, 3, 1), cl=True)
    yield pyramid(scale, 13)
    yield pyramid(scale, 13, BF16, cl=True)
    yield pyramid(scale, 5)
    yield tiny(pooling(scale, (1, 2, 4, 4), HALVING))

    yield pooling(scale, videos, STEM)
    yield pooling(scale, videos, STEM, BF16, cl=True)
    yield pooling(scale, (8, 32, 33, 65, 65), HALVING)
    yield tiny(pooling(scale, (1, 2, 4, 4, 4), HALVING))

    yield pooling(scale, (64, 128, 8191), STEM)
    yield tiny(pooling(scale, (1, 2, 8), HALVING))

    yield grad_grad(scale, images, STEM)
    yield grad_grad(scale, images, STEM, BF16, cl=True)
    yield grad_grad(scale, (128, 64, 111, 111), HALVING)
    yield grad_grad(scale, videos, STEM)
    yield tiny(grad_grad(scale, (1, 2, 4, 4), HALVING))
