"""Every operator works under torch.func, and reaches its kernels where the docs say so."""

import itertools

import pytest
import torch
from support.accuracy import assert_near
from support.derivatives import positional, random_probe
from support.recording import Recorder
from support.tensors import as_tuple, place, tensors_in
from table import every_operator, operators_promising, operators_where

import torchops


def along_directions(operator, function, arguments):
    """A scalar function of one step length per input, which keeps its Hessian small."""
    call, inputs = positional(operator, function, arguments)
    directions = [random_probe(tensor, seed) for seed, tensor in enumerate(inputs)]

    def loss(steps):
        moved = (x + step * d for x, step, d in zip(inputs, steps, directions, strict=True))
        return sum(output.sin().sum() for output in call(*moved))

    return loss, inputs[0].new_zeros(len(inputs))


def formula_derivatives(operator, sample):
    formula, origin = along_directions(operator, operator.formula, sample)
    gradient = torch.autograd.functional.jacobian(formula, origin)
    return gradient, torch.autograd.functional.hessian(formula, origin)


@every_operator
def test_func_grad_jvp_and_hessian(operator, device):
    sample = operator.sample(2, 3)
    gradient, hessian = formula_derivatives(operator, sample)
    loss, origin = along_directions(operator, operator.function, place(sample, device))
    assert_near(torch.func.grad(loss)(origin), gradient, "grad")
    assert_near(torch.func.jvp(loss, (origin,), (origin + 1,))[1], gradient.sum(), "jvp")
    assert_near(torch.func.hessian(loss)(origin), hessian, "hessian")


@operators_promising("own_kernels")
def test_func_grad_runs_the_kernels_of_plain_autograd(operator, device):
    if not operator.has_kernels_on(device):
        pytest.skip("plain autograd runs PyTorch's kernels")
    loss, origin = along_directions(operator, operator.function, operator.arguments(device))
    with Recorder() as plain:
        torch.autograd.functional.jacobian(loss, origin)
    with Recorder() as transformed:
        torch.func.grad(loss)(origin)
    assert [call.operator for call in transformed.calls] == [call.operator for call in plain.calls]


@every_operator
def test_transforms_around_a_fused_forward(operator):
    sample = operator.sample(2, 3)
    gradient, hessian = formula_derivatives(operator, sample)
    loss, origin = along_directions(operator, operator.function, sample)
    func, one = torch.func, origin.new_ones(())
    assert_near(func.jacrev(func.jacrev(loss))(origin), hessian, "jacrev twice")
    assert_near(func.grad(lambda x: func.grad(loss)(x).sum())(origin), hessian.sum(0), "grad twice")
    assert_near(func.vmap(func.grad(loss))(origin[None])[0], gradient, "vmap of grad")
    _, pull_back = func.vjp(loss, origin)
    assert_near(pull_back(one)[0], gradient, "vjp")
    assert_near(func.jvp(pull_back, (one,), (one,))[1][0], gradient, "jvp of vjp")
    leaf = origin.clone().requires_grad_()
    (outer,) = torch.autograd.grad(func.jacrev(loss)(leaf).sum(), leaf)
    assert_near(outer, hessian.sum(0), "autograd around jacrev")


def test_third_order_by_nested_grad():
    def third(function):
        for _ in range(3):
            function = torch.func.grad(function)
        return function(torch.tensor(0.3, dtype=torch.float64))

    ours = third(lambda x: torchops.sam(x, x.cos(), "mish"))
    assert_near(ours, third(lambda x: torch.nn.functional.mish(x * x.cos())))


def test_a_compiled_jacrev_gives_the_jacobian():
    jacobian = torch.func.jacrev(lambda x: torchops.softmax(x, 1))
    x = torch.randn(2, 4)
    compiled = torch.compile(jacobian, backend="aot_eager", fullgraph=True)
    assert_near(compiled(x), torch.func.jacrev(lambda x: x.softmax(1))(x))


@pytest.mark.parametrize(
    ("function", "changed"),
    [
        *itertools.product([torchops.sam, torchops.scale_channels], ["x", "gate"]),
        (lambda x, gate: torchops.suppress(x, 0.5), "x"),
    ],
)
def test_vjp_refuses_an_input_that_has_changed(device, function, changed):
    tensors = {"x": torch.randn(2, 3, 1, 1), "gate": torch.randn(4, 3, 1, 1)}
    tensors = place(tensors, device)
    y, pull_back = torch.func.vjp(lambda x: function(x, tensors["gate"][:2]), tensors["x"])
    tensors[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pull_back(y)


def test_a_mapped_result_can_be_changed_inside_grad():
    rows = torch.randn(3, 4)

    def loss(scale):
        return torch.func.vmap(lambda row: torchops.sam(row, row).mul_(scale))(rows).sum()

    assert_near(torch.func.grad(loss)(torch.ones(())), rows.square().sum())


def test_an_ensemble_of_batch_norms_tracks_as_pytorchs_does():
    def trained(kind):
        tensors = torch.func.stack_module_state([kind(4) for _ in range(2)])
        call = torch.func.vmap(lambda tensors, x: torch.func.functional_call(kind(4), tensors, x))
        return call(tensors, images), tensors[1]

    images = torch.randn(2, 3, 4, 2, 2)
    torch.testing.assert_close(trained(torchops.BatchNormAct2d), trained(torch.nn.BatchNorm2d))


def test_func_grad_records_nothing_outside_when_gradients_are_off():
    gate = torch.rand(3, requires_grad=True)
    with torch.no_grad():
        gradient = torch.func.grad(lambda x: torchops.sam(x, gate).sum())(torch.ones(3))
    assert not gradient.requires_grad
    assert_near(gradient, gate.detach())


@every_operator
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_func_vmap(operator, device, autocast):
    samples = [operator.arguments(device, torch.float32) for _ in range(3)]
    names = [name for name in tensors_in(samples[0]) if name not in operator.structure]
    stacked = {name: torch.stack([sample[name] for sample in samples]) for name in names}
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        mapped = torch.func.vmap(lambda tensors: operator.function(**samples[0] | tensors))(stacked)
    lowered = autocast and "autocast_promotes" in operator.exempt
    with torch.autocast(device.type, torch.bfloat16, enabled=lowered):
        looped = [as_tuple(operator.function(**sample)) for sample in samples]
    for actual, expected in zip(as_tuple(mapped), zip(*looped, strict=True), strict=True):
        assert actual.dtype == expected[0].dtype
        assert_near(actual, torch.stack(expected))


def test_vmap_does_not_take_the_mapped_dimension_for_a_row(device):
    with pytest.raises(ValueError, match="got 0 dimensions"):
        torch.func.vmap(torchops.sparse_relu)(torch.ones(3, device=device))


def test_vmap_over_single_numbers_reaches_the_kernel(device):
    x = torch.arange(3.0, device=device)
    with Recorder() as recorder:
        assert torch.func.vmap(lambda x: torchops.scale_add(x, 2, 1))(x).tolist() == [1, 3, 5]
    assert recorder.calls


# Arguments whose mapping reaches the operator's own kernel.
MAPPED_ARGUMENTS = {
    "equation_construction": ("jacobian", "gradient", "difference", "weight"),
    "sample_with_gradient": ("features", "points"),
    "warp": ("input", "index", "weight"),
    "solve_damped": ("left", "right"),
    "se3_exp": ("twist",),
    "alignment_equations": ("source", "target", "pose"),
    "update_pose": ("pose", "left", "right"),
    "lstm_gates": ("cell", "gates"),
    "lstm_gates4": ("cell", "f"),
    "conv_lstm_gates": ("cell", "gates"),
    "layer_norm_lstm_gates": ("cell", "hidden_products"),
    "sparse_relu": ("x",),
    "max_pool1d": ("input",),
    "max_pool2d": ("input",),
    "max_pool3d": ("input",),
    "upsample": ("x",),
    "sam": ("gate",),
    "shortcut": ("x",),
    "softmax": ("x",),
    "tree_softmax": ("x",),
    "reorg": ("x",),
    "flatten": ("x",),
    "batch_norm_act": ("x", "weight"),
    "channel_moments": ("x",),
    "lstm_layer": ("input", "weight_hh"),
    "tensor_compose": ("left", "right"),
}
# The same for an ensemble, whose kernel is called once for each member.
MAPPED_PARAMETERS = {
    "lstm_gates": ("cell", "bias"),
    "conv_lstm_gates": ("gates", "bias", "peephole"),
    "tensor_compose": ("left", "tensor"),
}


@operators_where(lambda operator: operator.name in MAPPED_ARGUMENTS)
def test_vmap_reaches_the_kernel_and_its_backward(operator, device):
    check_mapping(operator, device, MAPPED_ARGUMENTS[operator.name])


@operators_where(lambda operator: operator.name in MAPPED_PARAMETERS)
def test_vmap_over_parameters_reaches_them_too(operator, device):
    check_mapping(operator, device, MAPPED_PARAMETERS[operator.name])


def check_mapping(operator, device, mapped_names):
    samples = [operator.arguments(device, torch.float64) for _ in range(3)]
    names = [name for name in mapped_names if name in tensors_in(samples[0])]
    stacked = {name: torch.stack([sample[name] for sample in samples], dim=1) for name in names}
    leaves = [tensor.requires_grad_() for tensor in stacked.values() if tensor.is_floating_point()]

    def call(tensors):
        return as_tuple(operator.function(**samples[0] | tensors))[0]

    mapped = torch.func.vmap(call, in_dims=1)(stacked)
    with Recorder() as recorder:
        gradients = torch.autograd.grad(mapped.square().sum(), leaves)
    assert bool(recorder.calls) == ("backward_kernels" not in operator.exempt)
    looped = torch.stack([call({k: v[:, i] for k, v in stacked.items()}) for i in range(3)])
    expected = torch.autograd.grad(looped.square().sum(), leaves)
    for actual, wanted in zip((mapped, *gradients), (looped, *expected), strict=True):
        assert_near(actual, wanted)
