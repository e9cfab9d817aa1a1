"""The per-channel operators: batch norm, moments and the affine step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from formulas import darknet as formulas
from support.accuracy import (
    assert_all_finite,
    assert_identical,
    assert_matches_formula,
    assert_near,
    assert_values,
)
from support.derivatives import derivatives, random_probe, with_leaves
from support.layers import (
    KERNEL_MAPS,
    LAYOUTS,
    MAPS,
    both_layouts,
    check,
    check_laid_out,
    map_sweep,
    sweep,
)
from support.tensors import (
    DTYPES,
    case,
    channels_last,
    every_dtype,
    large,
    map_tensors,
    normal,
    place,
    strided,
)
from table import darknet as table

import torchops

F64, F32, F16, BF16 = DTYPES
STATISTICS = ("running_mean", "running_var")
OTHER_RANKS = [((7, 5),), ((300, 16),), ((3, 4, 11),), ((2, 8, 3, 4, 5),)]

map_cases = pytest.mark.parametrize(("shape", "activation", "layout", "dtype"), map_sweep())


def tracking_arguments(*shape):
    """Training, with running statistics to update."""
    return table.batch_norm_arguments(*shape, training=False) | {"training": True, "momentum": 0.25}


def assert_tracked(arguments, before, steps=1):
    """The running statistics have moved from those of `before` as PyTorch's do."""
    expected = map_tensors(torch.clone, place(before, "cpu"))
    for _ in range(steps):
        statistics = (expected[name] for name in STATISTICS)
        F.batch_norm(expected["x"], *statistics, training=True, momentum=expected["momentum"])
    for name in STATISTICS:
        assert_near(arguments[name], expected[name], name)


@map_cases
def test_training_shapes(device, shape, activation, layout, dtype):
    arguments = table.batch_norm_arguments(*shape) | {"activation": activation}
    if activation in ("leaky", "swish"):
        del arguments["residual"]
    check_laid_out("batch_norm_act", arguments, device, layout, dtype)


@map_cases
def test_evaluation_shapes(device, shape, activation, layout, dtype):
    arguments = table.batch_norm_arguments(*shape, training=False) | {"activation": activation}
    if activation in ("mish", "linear"):
        del arguments["residual"]
    check_laid_out("batch_norm_act", arguments, device, layout, dtype)


@map_cases
def test_affine_shapes(device, shape, activation, layout, dtype):
    arguments = table.affine_arguments(*shape) | {"activation": activation}
    check_laid_out("channel_affine", arguments, device, layout, dtype)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    list(sweep([(shape,) for shape in (*MAPS, (70_000, 2, 1, 1))], len(KERNEL_MAPS))),
)
def test_moments_shapes(device, shape, layout, dtype):
    arguments = {"x": 2 * normal(*shape) + 1, "correction": shape[0] % 2}
    check_laid_out("channel_moments", arguments, device, layout, dtype)


@pytest.mark.parametrize(("shape", "layout", "dtype"), list(sweep(OTHER_RANKS, 0)))
def test_batch_norm_of_other_ranks(device, shape, layout, dtype):
    arguments = table.batch_norm_arguments(*shape, training=dtype != F64)
    check_laid_out("batch_norm_act", arguments, device, layout, dtype)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        # Channels that fit in the shared memory of one block, of several, and of none.
        case((4, 3, 76, 76), "planar", F32, kernels=True),
        case((32, 1, 104, 104), "planar", BF16),
        case((65, 1, 151, 101), "planar", F32),
        case((8, 8, 75, 77), "last", BF16, kernels=True),
        case((100, 3, 19, 19), "last", F32),
        case((5, 3, 41, 43), "planar", torch.float64, kernels=True),
    ],
)
def test_long_channels(device, shape, layout, dtype):
    arguments = table.batch_norm_arguments(*shape) | {"residual": None}
    check_laid_out("batch_norm_act", arguments, device, layout, dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("channels", [65, 2101])
def test_sums_of_many_adjacent_channels_on_the_cpu(channels, dtype):
    cpu = torch.device("cpu")
    arguments = table.batch_norm_arguments(3, channels, 5, 7) | {"activation": "leaky"}
    check_laid_out("batch_norm_act", arguments, cpu, "last", dtype)
    arguments = table.gated_arguments(False, 3, channels, 5, 7)
    check_laid_out("scale_channels", arguments, cpu, "last", dtype)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "residual"),
    [
        # Planes whose channels are one chunk, several, and more than a GPU keeps at once.
        case((24, 2100, 13, 13), "planar", BF16, False),
        case((8, 70, 90, 90), "planar", F32, True, kernels=True),
        case((9, 40, 155, 157), "planar", F16, False, kernels=True),
        case((3, 2, 1500, 1500), "planar", F32, False),
        # Rows that stay in shared memory, and that pass through it.
        case((3, 4096, 5, 7), "last", BF16, True, kernels=True),
        case((7, 24, 301, 303), "last", F32, True, kernels=True),
        case((11, 200, 97, 99), "last", F16, False),
    ],
)
def test_images_that_are_kept_on_the_chip(shape, layout, dtype, residual):
    def on_gpu(**arguments):
        return formulas.batch_norm_act(**map_tensors(torch.Tensor.cuda, arguments))

    def lay_out(image):
        return LAYOUTS[layout](image) if image.dim() == 4 else image

    def probe(like, seed):
        places = torch.arange(like.numel(), device="cuda").view(like.shape)
        return lay_out((places % 13 / 8 - 0.5).to(like))

    def random(*sizes):
        return lay_out(torch.randn(sizes, device="cuda").add_(0.5).to(dtype))

    arguments = {"x": random(*shape), "weight": random(shape[1]), "bias": random(shape[1])}
    arguments |= dict.fromkeys(STATISTICS) | {"training": True, "activation": "mish"}
    arguments["residual"] = random(*shape) if residual else None
    assert_matches_formula(torchops.batch_norm_act, on_gpu, arguments, order=1, probe=probe)


@pytest.mark.kernels
@both_layouts
@pytest.mark.parametrize("shape", [(3, 8, 4, 4), (3, 8, 5, 5), (2, 3, 7, 9), (4, 16, 1, 1)])
@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_from_a_concatenation(device, shape, layout, training):
    def joined(function):
        return lambda **arguments: torch.cat([function(**arguments)] * 2, 1)

    lay_out = LAYOUTS[layout]
    arguments = place(table.batch_norm_arguments(*shape, training=training), device, F32)
    assert_matches_formula(
        joined(torchops.batch_norm_act),
        joined(formulas.batch_norm_act),
        map_tensors(lay_out, arguments),
        constant=STATISTICS,
        probe=lambda like, seed: lay_out(random_probe(like, seed)),
    )


@pytest.mark.parametrize("images", [0, 2])
@pytest.mark.parametrize("counter", [torch.int64, torch.float32], ids=str)
def test_the_module_counts_its_batches(device, images, counter):
    norm = torchops.BatchNormAct2d(3).to(device)
    norm.num_batches_tracked = norm.num_batches_tracked.to(counter)
    for _ in range(2):
        norm(torch.randn(images, 3, 2, 2, device=device))
    norm.eval()(torch.randn(2, 3, 2, 2, device=device))
    assert norm.num_batches_tracked == 2


@pytest.mark.kernels
@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize("omitted", [["weight"], ["bias"], ["weight", "bias", "residual"]], ids=str)
def test_batch_norm_without_optional_arguments(device, training, omitted):
    arguments = table.batch_norm_arguments(2, 8, 3, 5, training=training) | dict.fromkeys(omitted)
    check("batch_norm_act", place(arguments, device, F32))


@pytest.mark.kernels
@pytest.mark.parametrize("omitted", [["scale"], ["bias"], ["scale", "bias"]], ids=str)
def test_affine_without_optional_arguments(device, omitted):
    arguments = table.affine_arguments(2, 8, 3, 5) | dict.fromkeys(omitted)
    check("channel_affine", place(arguments, device, F32))


@pytest.mark.parametrize("name", ["x", "residual"])
def test_input_and_residual_in_different_layouts(device, name):
    arguments = place(table.batch_norm_arguments(2, 8, 3, 4), device, F32)
    check("batch_norm_act", arguments | {name: channels_last(arguments[name])})


@both_layouts
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (2, 3, 70, 71), (4, 2)])
def test_mapped_moments_are_each_samples_own(device, layout, shape):
    samples = [normal(*shape).to(device) + 100 * n for n in range(3)]
    x = torch.stack([sample.movedim(1, -1) for sample in samples]).movedim(-1, 2)
    arguments = {"x": x if layout == "last" else x.contiguous()}
    mapped = (torch.func.vmap(f) for f in (torchops.channel_moments, formulas.channel_moments))
    assert_matches_formula(*(lambda x, f=f: f(x) for f in mapped), arguments)


def test_known_answers(device):
    # The channels have means 2 and 10, and population variances 1 and 4.
    x = torch.tensor([[[[1.0]], [[8.0]]], [[[3.0]], [[12.0]]]], device=device)
    mean, variance, weight, bias = x.new_tensor([[0, 0], [1, 1], [2, 3], [0, 1]]).unbind()
    assert_values(torch.stack(torchops.channel_moments(x)), [[2, 10], [2, 8]])
    assert_values(torchops.channel_affine(x, weight, bias).flatten(), [2, 25, 6, 37])
    output = torchops.batch_norm_act(x, mean, variance, weight, bias, True, 0.5, 1e-12, "leaky", x)
    assert_values(output.flatten(), [1 - 0.2, 8 - 0.2, 3 + 2, 12 + 4])
    assert_values(torch.stack([mean, variance]), [[1, 5], [1.5, 4.5]])


def test_batch_norm_has_pytorchs_defaults(device):
    ours = [tensor.to(device) for tensor in (normal(2, 3, 4, 5), normal(3), normal(3).exp() / 1e4)]
    theirs = [tensor.clone() for tensor in ours]
    for options in {}, {"training": True}:
        assert_near(torchops.batch_norm_act(*ours, **options), F.batch_norm(*theirs, **options))
    assert_near(torch.stack(ours[1:]), torch.stack(theirs[1:]))


@pytest.mark.kernels
@both_layouts
@every_dtype
def test_running_statistics_move_once_however_often_it_is_differentiated(device, layout, dtype):
    float32 = table.PER_CHANNEL if dtype == BF16 else ()
    arguments = place(tracking_arguments(3, 12, 5, 7), device, dtype, float32)
    before = map_tensors(torch.clone, arguments)
    arguments = map_tensors(LAYOUTS[layout], arguments)
    derivatives(torchops.batch_norm_act, arguments, order=3, constant=STATISTICS)
    assert_tracked(arguments, before)


def test_running_statistics_that_are_views(device):
    before = place(tracking_arguments(3, 4, 5, 7), device, F32)
    arguments = map_tensors(strided, before)
    torchops.batch_norm_act(**arguments)
    assert_tracked(arguments, before)


def test_two_calls_before_one_backward(device):
    """The second call changes the running statistics, which the first backward must not need."""
    arguments, leaves = with_leaves(place(tracking_arguments(3, 4, 5, 7), device), STATISTICS)

    def gradient(function):
        loss = function(**arguments).sin().sum() + function(**arguments).cos().sum()
        return torch.autograd.grad(loss, leaves["x"])[0]

    assert_near(gradient(torchops.batch_norm_act), gradient(formulas.batch_norm_act))


def test_tracking_passes_opcheck(device):
    arguments, _ = with_leaves(place(tracking_arguments(2, 3, 2, 4), device), STATISTICS)
    outcome = torch.library.opcheck(torch.ops.torchops.batch_norm_act.default, (), arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.cuda
def test_a_cuda_graph_moves_the_running_statistics_on_every_replay():
    before = place(tracking_arguments(3, 4, 5, 7), "cuda", F32)
    arguments, graph = map_tensors(torch.clone, before), torch.cuda.CUDAGraph()
    torchops.batch_norm_act(**arguments)
    with torch.cuda.graph(graph):
        torchops.batch_norm_act(**arguments)
    graph.replay()
    graph.replay()
    assert_tracked(arguments, before, steps=3)


def test_an_empty_batch(device):
    before = place(tracking_arguments(0, 3, 2, 4), device, F32)
    arguments = map_tensors(torch.clone, before)
    assert torchops.batch_norm_act(**arguments).shape == (0, 3, 2, 4)
    assert_identical(*([values[name] for name in STATISTICS] for values in (arguments, before)))
    assert torch.stack(torchops.channel_moments(arguments["x"])).isnan().all()


def test_training_on_one_value_per_channel_is_refused(device):
    with pytest.raises((ValueError, RuntimeError), match=r"batch_norm_act.*\bx\b"):
        torchops.batch_norm_act(**place(tracking_arguments(1, 3, 1, 1), device))


@both_layouts
@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (16, 8, 38, 38)], ids=str)
def test_a_mean_1000_deviations_from_zero(device, layout, shape):
    """A variance taken as mean(x^2) - mean(x)^2 would be wrong by several percent."""
    x = LAYOUTS[layout](torch.randn(shape) + 1000)
    exact = formulas.channel_moments(x.double())
    running = [torch.zeros(shape[1], device=device) for _ in STATISTICS]
    output = torchops.batch_norm_act(x.to(device), *running, training=True, momentum=1.0)
    for actual in running, torchops.channel_moments(x.to(device)):
        torch.testing.assert_close([y.cpu().double() for y in actual], exact, rtol=1e-4, atol=0)
    # float32 holds such a mean to about 1e-4.
    expected = formulas.batch_norm_act(x.double(), None, None, training=True)
    assert_near(output, expected, slack=5e-4)


@both_layouts
def test_moments_when_the_first_value_is_far_from_the_rest(device, layout):
    """Sums that are shifted by the first value lose their digits here."""
    x = torch.randn(16, 4, 38, 38)
    x[0, :, 0, 0] = 300
    variance = torchops.channel_moments(LAYOUTS[layout](x).to(device))[1]
    exact = formulas.channel_moments(x.double())[1]
    torch.testing.assert_close(variance.cpu().double(), exact, rtol=1e-4, atol=0)


@both_layouts
@pytest.mark.parametrize("value", [0.0, 0.1, 10_000.0])
def test_constant_channels_are_finite(device, layout, value):
    arguments = place(table.batch_norm_arguments(3, 4, 13, 13), device, F32)
    arguments["x"] = LAYOUTS[layout](arguments["x"].fill_(value))
    assert_all_finite(derivatives(torchops.batch_norm_act, arguments))
    assert (torchops.channel_moments(arguments["x"])[1] >= 0).all()


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_x_is_the_only_image_saved_for_backward(device, training):
    arguments = place(tracking_arguments(4, 3, 8, 8) | {"training": training}, device, F32)
    arguments, saved = with_leaves(arguments, STATISTICS)[0], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        torchops.batch_norm_act(**arguments)
    images = {tensor.data_ptr() for tensor in saved if tensor.numel() > 8 * 3}
    assert images == {arguments["x"].data_ptr()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": None},
        {"momentum": 0.5, "eps": 0.01},
        {"affine": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
def test_module_trains_like_pytorchs(device, settings):
    settings = settings | {"device": device, "dtype": F64}
    ours = torchops.BatchNormAct2d(5, **settings, activation="mish")
    theirs = torch.nn.BatchNorm2d(5, **settings)
    assert_identical(ours.state_dict(), theirs.state_dict())

    def step(module, forward, x):
        x = x.clone().requires_grad_()
        output, leaves = forward(x), [x, *module.parameters()]
        gradients = torch.autograd.grad(output.sin().mean(), leaves)
        for parameter, gradient in zip(leaves[1:], gradients[1:], strict=True):
            parameter.data -= gradient
        return output, gradients, module.state_dict()

    for number, training in enumerate([True, True, True, False, True, False]):
        x, residual = (normal(2 + number, 5, 3, 4).to(device) + number for _ in range(2))
        torch.testing.assert_close(
            step(ours.train(training), lambda x, r=residual: ours(x, r), x),
            step(theirs.train(training), lambda x, r=residual: F.mish(theirs(x)) + r, x),
        )


def test_module_loads_pytorchs_state_dict(device):
    ours, theirs, x = torchops.BatchNormAct2d(3), torch.nn.BatchNorm2d(3), torch.randn(2, 3, 4, 5)
    theirs(2 * x + 1)
    ours.load_state_dict(theirs.state_dict())
    assert_near(ours.to(device).eval()(x.to(device)), theirs.eval()(x))


def test_a_compiled_module_moves_its_running_statistics(device):
    eager = torchops.BatchNormAct2d(3, device=device, activation="leaky")
    twin = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    for module in (eager, compiled):
        torch.manual_seed(0)
        for _ in range(2):
            module(torch.randn(2, 3, 4, 5, device=device) + 1).sum().backward()
    torch.testing.assert_close(twin.state_dict(), eager.state_dict())


def test_module_under_autocast_keeps_a_16_bit_input_16_bit(device):
    module, x = torchops.BatchNormAct2d(3, device=device), torch.randn(2, 3, 4, 5).to(device, BF16)
    with torch.autocast(device.type, BF16):
        output = module(x)
    assert (output.dtype, module.running_mean.dtype) == (BF16, F32)
    assert_near(module.running_mean, 0.1 * x.double().mean((0, 2, 3)))


def test_channel_affine_module_starts_as_its_activation(device):
    module, x = torchops.ChannelAffine(3, "leaky").to(device), torch.randn(2, 3, 4, 5).to(device)
    assert_identical(module.state_dict(), {"weight": torch.ones(3), "bias": torch.zeros(3)})
    assert_near(module(x), F.leaky_relu(x, 0.1))


@large
@pytest.mark.parametrize("channels", [1, 8])
def test_more_than_2_to_the_31_elements_in_one_image(roomy_gpu, channels):
    """Rows repeat, so a few of them have the statistics of the whole."""
    rows = channels_last(normal(1, channels, 4, 64).to(roomy_gpu, BF16))
    x = rows.movedim(1, -1).repeat(1, 2**31 // rows.numel() + 1, 1, 1).movedim(-1, 1)
    for actual, expected in zip(*(torchops.channel_moments(y, 0) for y in (x, rows)), strict=True):
        assert_near(actual, expected, slack=1e-4)

    def passes(x):
        arguments = {"x": x, "running_mean": None, "running_var": None}
        arguments |= {"training": True, "activation": "mish"}
        return derivatives(torchops.batch_norm_act, arguments, order=1, probe=lambda y, seed: y)

    expected = passes(rows)
    for name, value in passes(x).items():
        assert_near(value[:, :, -4:], expected[name], name)


@pytest.mark.cuda
@both_layouts
def test_large_batch_norms_on_two_streams_keep_their_bits(layout):
    x = LAYOUTS[layout](torch.randn(16, 64, 100, 100, device="cuda")).requires_grad_()
    square = torch.randn(4096, 4096, device="cuda")

    def passes():
        y = torchops.batch_norm_act(x, None, None, training=True, activation="mish")
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    expected, streams, found = passes(), [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams * 10:
        square @ square
        with torch.cuda.stream(stream):
            found.append(passes())
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for each in found for pair in zip(each, expected, strict=True))


@pytest.mark.parametrize("absent", ["running_var", "mean", "variance"])
def test_the_update_of_running_statistics_refuses_none(absent):
    tensors = {name: torch.ones(2) for name in (*STATISTICS, "mean", "variance")} | {absent: None}
    with pytest.raises(TypeError, match=f"a tensor for {absent}"):
        torch.ops.torchops._update_running_statistics(
            **tensors, batches=None, momentum=None, constant_momentum=0.1, count=4
        )
