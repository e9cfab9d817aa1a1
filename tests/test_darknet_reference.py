"""The layer operators reproduce the outputs that Darknet's own layers gave."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.layers import LAYOUTS, both_layouts

import torchops

WEIGHTS_HEADER_BYTES = 20


def over_all_values(softmax, x, *arguments, **settings):
    return softmax(x.flatten(1), *arguments, dim=1, **settings).view(x.shape)


# (network, layer, how that layer follows from the recorded outputs `y` of the layers before it)
LAYERS = [
    ("reorg", 1, lambda y, _: torchops.reorg(y[0], 2)),
    ("reorg3d", 1, lambda y, _: torchops.reorg3d(y[0], 2)),
    ("sam", 2, lambda y, _: torchops.sam(y[0], y[1])),
    ("scale_channels", 4, lambda y, _: torchops.scale_channels(y[0], y[3])),
    ("scale_channels", 6, lambda y, _: torchops.scale_channels(y[4], y[5])),
    ("shortcut_channels", 2, lambda y, _: torchops.shortcut(y[1], y[0], "leaky")),
    ("shortcut_channels", 4, lambda y, _: torchops.shortcut(y[3], y[2])),
    ("shortcut_sizes", 2, lambda y, _: torchops.shortcut(y[1], y[0], "leaky")),
    ("shortcut_sizes", 3, lambda y, _: torchops.upsample(y[2], 2)),
    ("shortcut_sizes", 5, lambda y, _: torchops.shortcut(y[4], y[2])),
    ("upsample", 1, lambda y, _: torchops.upsample(y[0], 3, 0.5)),
    ("upsample", 3, lambda y, _: torchops.upsample(y[2], -2)),
    (
        "softmax_groups",
        3,
        lambda y, _: over_all_values(torchops.softmax, y[2], groups=3, temperature=0.5),
    ),
    (
        "softmax_tree",
        3,
        lambda y, folder: over_all_values(
            torchops.tree_softmax, y[2], torchops.WordTree.read(folder / "model.tree")
        ),
    ),
]
# The 3x3 convolutions that a network starts with: whether they have batch norm, and activations.
CONVOLUTIONS = {
    "activations": (True, ["mish", "swish", "leaky", "logistic"]),
    "shortcut_sizes": (False, ["leaky"]),
}


def recorded(path, device, layout):
    with np.load(path) as arrays:
        return {name: LAYOUTS[layout](torch.from_numpy(arrays[name]).to(device)) for name in arrays}


def layer_outputs(folder, device, layout):
    arrays = recorded(folder / "layers.npz", device, layout)
    return [arrays[f"layer{number}"] for number in range(len(arrays))]


def assert_as_recorded(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@both_layouts
@pytest.mark.parametrize(
    ("network", "layer", "compute"), LAYERS, ids=[f"{row[0]}-{row[1]}" for row in LAYERS]
)
def test_layers_without_weights(test_data, device, layout, network, layer, compute):
    folder = test_data / "darknet" / "layers" / network
    outputs = layer_outputs(folder, device, layout)
    assert_as_recorded(compute(outputs, folder), outputs[layer])


@both_layouts
@pytest.mark.parametrize("network", CONVOLUTIONS)
def test_what_follows_a_convolution(test_data, device, layout, network):
    folder = test_data / "darknet" / "layers" / network
    floats = np.fromfile(folder / "model.weights", "<f4", offset=WEIGHTS_HEADER_BYTES)
    unread = torch.from_numpy(floats).to(device)
    x = recorded(folder / "golden.npz", device, layout)["input"]
    normalised, activations = CONVOLUTIONS[network]
    for activation, expected in zip(
        activations, layer_outputs(folder, device, layout), strict=False
    ):
        filters, vectors = expected.shape[1], 4 if normalised else 1
        sizes = [filters] * vectors + [filters * x.shape[1] * 9]
        bias, *norm, weight, unread = unread.split([*sizes, len(unread) - sum(sizes)])
        products = F.conv2d(x, weight.view(filters, -1, 3, 3), padding=1)
        if normalised:
            scale, mean, variance = norm
            x = torchops.batch_norm_act(
                products, mean, variance, scale, bias, activation=activation
            )
        else:
            x = torchops.channel_affine(products, bias=bias, activation=activation)
        assert_as_recorded(x, expected)
