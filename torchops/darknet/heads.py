"""The `[yolo]` and `[region]` layers. Their boxes are decoded in `boxes.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchops.normalization import channel_affine
from torchops.softmaxes import softmax, tree_softmax
from torchops.word_tree import WordTree

# The channels of one anchor: x, y, width, height, objectness, and then the classes.
OBJECTNESS, FIRST_CLASS = 4, 5


class Head(nn.Module):
    """A layer that predicts a box for each cell and each of its `anchors` (width, height).

    `distance_power` is None where suppression goes by plain IoU.
    """

    def __init__(
        self, anchors: Sequence[tuple[float, float]], classes: int, distance_power: float | None
    ) -> None:
        super().__init__()
        self.anchors = list(anchors)
        self.classes = classes
        self.distance_power = distance_power

    def by_anchor(self, x: Tensor) -> Tensor:
        """Views the layer's input or output as `[B, anchors, 5 + classes, H, W]`."""
        return x.reshape(x.shape[0], len(self.anchors), FIRST_CLASS + self.classes, *x.shape[2:])

    def extra_repr(self) -> str:
        return f"anchors={self.anchors}, classes={self.classes}"


class Yolo(Head):
    """The head of YOLOv3 and later. Its anchors are in pixels of the network's input."""

    squashed: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        anchors: Sequence[tuple[float, float]],
        classes: int,
        distance_power: float | None,
        scale_x_y: float,
        new_coords: bool,
    ) -> None:
        super().__init__(anchors, classes, distance_power)
        self.scale_x_y = scale_x_y
        self.new_coords = new_coords
        # Tables by channel keep the layer to whole-tensor passes, in the input's own layout.
        channels = len(anchors) * (FIRST_CLASS + classes)
        self.register_buffer("squashed", torch.empty(channels, 1, 1, dtype=torch.bool), False)
        self.register_buffer("scale", torch.empty(channels), False)
        self.register_buffer("shift", torch.empty(channels), False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        count = len(self.anchors)
        self.squashed.fill_(True).view(count, -1)[:, 2:OBJECTNESS].fill_(False)
        self.scale.fill_(1).view(count, -1)[:, :2].fill_(self.scale_x_y)
        self.shift.fill_(0).view(count, -1)[:, :2].fill_((1 - self.scale_x_y) / 2)

    def forward(self, x: Tensor) -> Tensor:
        if not self.new_coords:
            x = torch.where(self.squashed, x.sigmoid(), x)
        return x if self.scale_x_y == 1 else channel_affine(x, self.scale, self.shift)


class Region(Head):
    """The head of YOLOv2 and YOLO9000. Its anchors are in cells."""

    def __init__(
        self,
        anchors: Sequence[tuple[float, float]],
        classes: int,
        use_softmax: bool,
        tree: WordTree | None,
    ) -> None:
        super().__init__(anchors, classes, None)
        self.use_softmax = use_softmax
        self.tree = tree

    def forward(self, x: Tensor) -> Tensor:
        box, objectness, classes = self.by_anchor(x).split([OBJECTNESS, 1, self.classes], 2)
        if self.tree is not None:
            classes = tree_softmax(classes, self.tree, 2)
        elif self.use_softmax:
            classes = softmax(classes, 2)
        return torch.cat((box, objectness.sigmoid(), classes), 2).flatten(1, 2)
