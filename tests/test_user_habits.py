"""Ways in which people combine the operators with the rest of PyTorch."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_near
from torch import func

import torchops

TIED = [[[[1.0, 2.0], [2.0, 2.0]]]]


def squared_ties(x):
    return torchops.max_pool2d(x, 2, ties="all").square().sum()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_all_ties_keep_their_derivative_when_a_transform_is_traced():
    x = torch.tensor(TIED)
    assert func.linearize(squared_ties, x)[1](torch.ones_like(x)) == 12
    assert func.grad(func.functionalize(squared_ties))(x).flatten().tolist() == [0, 4, 4, 4]


def test_tied_infinities_each_get_the_gradient_under_a_transform():
    x = torch.full((1, 1, 2, 2), -torch.inf)
    gradient = func.grad(lambda x: torchops.max_pool2d(x, 2, ties="all").sum())(x)
    assert gradient.flatten().tolist() == [1, 1, 1, 1]


def test_global_pooling_compiles_for_several_lengths():
    pool = torch.compile(lambda x: torchops.max_pool1d(x, x.shape[-1]), backend="aot_eager")
    for length in (5, 7):
        x = torch.randn(2, 3, length)
        assert torch.equal(pool(x), x.amax(-1, keepdim=True))


def test_numpy_integers_are_sizes():
    x = torch.randn(1, 2, 4, 4)
    assert torch.equal(torchops.max_pool2d(x, np.int64(2)), torch.max_pool2d(x, 2))
    assert torchops.ConvLSTMCell(2, 3, np.int64(3)).weight.shape == (12, 5, 3, 3)


def test_a_stride_far_past_the_input_costs_nothing(device):
    x = torch.randn(1, 1, 8, 8, device=device, requires_grad=True)
    y = torchops.max_pool2d(x, 2, 2**29)
    assert y.item() == x[0, 0, :2, :2].max().item()
    assert torch.autograd.grad(y, x)[0].sum() == 1


def test_an_exported_and_decomposed_pool_can_be_trained():
    x = torch.randn(1, 2, 4, 4)
    pool = torch.export.export(torchops.MaxPool2d(2), (x,)).run_decompositions().module()
    assert torch.autograd.grad(pool(x.requires_grad_()).sum(), x)[0].sum() == 8


def test_autocast_takes_a_16_bit_confidence_beside_float32_inputs(device):
    jacobian, difference = (
        torch.randn(1, 9, 2, 3, device=device),
        torch.ones(1, 9, 2, device=device),
    )
    weight = torch.rand(1, 9, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        left, _ = torchops.equation_construction(jacobian, None, difference, weight)
    assert_near(left, torchops.equation_construction(jacobian, None, difference, weight.float())[0])


def test_autocast_does_not_lower_the_equations_gradient_under_a_transform(device):
    difference = torch.randn(1, 50, 2, device=device)
    jacobian = torch.randn(1, 50, 2, 3, device=device)

    def loss(jacobian):
        return torchops.equation_construction(jacobian, None, difference)[0].square().sum()

    with torch.autocast(device.type, torch.bfloat16):
        gradient = func.grad(loss)(jacobian)
    assert_near(gradient, func.grad(loss)(jacobian))


def test_a_masked_point_with_a_huge_jacobian_has_zero_gradients(device):
    shapes = (1, 2, 2, 6), (1, 2, 3, 2), (1, 2, 3)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    inputs[0][0, 0] = 1e20
    weight = torch.tensor([[0.0, 1.0]], device=device)
    left, right = torchops.equation_construction(*(x.requires_grad_() for x in inputs), weight)
    for gradient in torch.autograd.grad(left.sum() + right.sum(), inputs):
        assert not gradient[0, 0].any()


def test_a_gradient_with_a_graph_can_be_changed_in_place(device):
    rows = torch.randn(3, 2, device=device, requires_grad=True)
    index, weight = torch.tensor([[0, 2]], device=device), torch.ones(1, 2, device=device)
    output = torchops.warp(rows, index, weight.requires_grad_())
    (gradient,) = torch.autograd.grad(output.sum(), rows, create_graph=True)
    assert gradient.mul_(2)[:, 0].tolist() == [2, 0, 2]


def test_a_nan_in_one_target_does_not_reach_a_shared_damping(device):
    damping = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Softplus())
    layer = torchops.DenseAlignment(levels=1, iterations=2, damping=damping).to(device)
    source = torch.rand(2, 1, 16, 16, device=device)
    target = source + 0.01 * torch.rand_like(source)
    target[1, 0, 8, 8] = torch.nan
    intrinsics = torch.tensor([[16, 16, 7.5, 7.5]] * 2, device=device)
    result = layer(source, target, 1 + torch.rand(2, 16, 16, device=device), intrinsics)
    assert result.ok.tolist() == [True, False]
    gradients = torch.autograd.grad(result.pose[0].sum(), list(layer.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
