"""The operator behind LSTM: each of its kernels, at any scale, and beside other work."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from formulas import lstm as formulas
from support.accuracy import (
    assert_all_finite,
    assert_all_near,
    assert_identical,
    assert_matches_formula,
    assert_near,
)
from support.derivatives import derivatives
from support.hardware import portable_kernels
from support.process import run_in_own_process
from support.tensors import DTYPES, case, half_dtypes, large, map_tensors, place, short_name
from table.lstm import MASKS, layer_arguments

import torchops

F64, F32, F16, BF16 = DTYPES
TF32 = "tf32"
EVERYTHING = "lengths dropout zoneout layer_norm"
# Enough for a GPU to choose a persistent kernel, and to use its buffers several times over.
STEPS = 13

run = partial(derivatives, torchops.lstm_layer, constant=MASKS)
on_both_gpu_paths = pytest.mark.parametrize(
    "hardware", [nullcontext, portable_kernels], ids=["native", "portable"]
)


def cosine(like, seed):
    """A probe that is made on the device, so that the host does not wait for it."""
    return like.cos()


def in_float32(**arguments):
    outputs = torchops.lstm_layer(**place(arguments, arguments["input"].device, F32))
    return tuple(output.half() for output in outputs)


def check(device, steps, batch, width, directions, features, dtype):
    """TF32 has the precision of float16, so it is given float16's values and tolerance."""
    torch.backends.cudnn.allow_tf32 = dtype == TF32
    function, dtype = (in_float32, F16) if dtype == TF32 else (torchops.lstm_layer, dtype)
    sample = layer_arguments(steps, batch, width, features, directions, inputs=min(width + 2, 24))
    arguments = place(sample, device, dtype)

    def loop_on_device(**arguments):
        """A CPU takes minutes over the GPU's sizes in float16."""
        return formulas.lstm_layer(**map_tensors(lambda tensor: tensor.to(device), arguments))

    assert_matches_formula(function, loop_on_device, arguments, constant=MASKS)


def feature_sweep():
    alone = ["", "bare", "lengths", "resets", "dropout", "zoneout", "layer_norm", "projection"]
    together = [
        "packed",
        "packed bare dropout zoneout layer_norm",
        "lengths resets dropout zoneout",
        "lengths resets layer_norm bare",
        f"{EVERYTHING} projection",
    ]
    sizes = itertools.cycle([(5, 19), (1, 8), (18, 33)])
    for turn, features in enumerate(alone + together):
        for number, dtype in enumerate(DTYPES):
            directions = 1 if "resets" in features else 1 + (turn + number) % 2
            yield case(STEPS, *next(sizes), directions, features, dtype)


SIZES = ("steps", "batch", "width", "directions", "features", "dtype")
SMALLEST = [
    case(*sizes, directions, features, F32)
    for sizes in [(1, 1, 1), (1, 3, 8), (2, 1, 1), (STEPS, 0, 4)]
    for directions, features in [(1, "bare resets"), (2, EVERYTHING)]
]


@pytest.mark.parametrize(SIZES, [*feature_sweep(), *SMALLEST])
def test_each_option_matches_a_plain_loop(device, steps, batch, width, directions, features, dtype):
    check(device, steps, batch, width, directions, features, dtype)


# Steps, batch, width and features, for each type in turn.
SMALL_WALKS = [
    *((STEPS, 3, width, "") for width in (1, 16, 17, 32, 33, 48, 49, 65, 64, 96, 81, 63)),
    *((steps, 2, width, "bare") for steps, width in [(1, 20), (2, 90), (3, 7), (4, 95)]),
    (5, 300, 6, ""),
    (40, 1, 50, ""),
]
TILED_WALKS = [
    *((5, 2101, width, "") for width in (8, 24, 40, 64, 72, 128)),
    *((steps, 1003, width, "bare") for steps, width in [(1, 104), (2, 128), (STEPS, 88)]),
    (STEPS, 500, 48, ""),
]
# The path is chosen from estimates of time; these are the choices meant for an H100.
GPU_PATHS = [
    # A block takes one sequence.
    *(
        case(steps, batch, width, 1 + number % 2, features, DTYPES[number % 4], kernels=True)
        for number, (steps, batch, width, features) in enumerate(SMALL_WALKS)
    ),
    # A block takes eight sequences forward.
    *(
        case(
            steps,
            batch,
            width,
            1 + number // 2 % 2,
            features,
            (F16, BF16)[number % 2],
            kernels=True,
        )
        for number, (steps, batch, width, features) in enumerate(TILED_WALKS)
    ),
    # One block holds the weights.
    case(STEPS, 3, 20, 1, "lengths resets dropout zoneout", F32, kernels=True),
    case(STEPS, 9, 64, 2, "packed", TF32, kernels=True),
    case(STEPS, 17, 128, 2, "", F16, kernels=True),
    case(STEPS, 5, 100, 2, EVERYTHING, BF16, kernels=True),
    case(STEPS, 1, 128, 1, "bare", BF16),
    case(STEPS, 20, 48, 1, "layer_norm", TF32),
    case(STEPS, 2500, 32, 2, "lengths", F16),
    # A group of blocks shares them.
    case(STEPS, 3, 65, 2, "lengths dropout zoneout", F32, kernels=True),
    case(STEPS, 9, 128, 1, "resets layer_norm", TF32, kernels=True),
    case(STEPS, 20, 200, 2, "packed zoneout", F16, kernels=True),
    case(STEPS, 1, 256, 1, "bare", BF16, kernels=True),
    case(STEPS, 1, 256, 1, "", TF32),
    case(STEPS, 64, 256, 2, "", TF32),
    case(STEPS, 7, 129, 2, EVERYTHING, F16),
    case(STEPS, 6, 300, 2, "packed layer_norm", F32),
    case(STEPS, 32, 512, 1, "lengths resets dropout zoneout", BF16),
    case(STEPS, 32, 512, 1, "layer_norm", BF16),
    case(STEPS, 20, 650, 2, "lengths", TF32),
    case(STEPS, 16, 768, 1, "", F16),
    case(STEPS, 4, 1024, 1, "", F32),
    case(STEPS, 3, 1500, 1, "", BF16),
    case(4, 2, 1500, 1, "", TF32),
    # There are more rows than the groups take at once.
    case(STEPS, 1100, 136, 2, "lengths", BF16, kernels=True),
    case(STEPS, 1030, 256, 1, "packed", TF32),
    case(STEPS, 130, 1024, 1, "resets", BF16),
    case(STEPS, 600, 200, 2, "layer_norm", F16),
    # A launch for each step.
    case(5, 3, 20, 2, EVERYTHING, F64, kernels=True),
    case(5, 9, 40, 2, "packed projection dropout zoneout", F16, kernels=True),
    case(5, 4, 33, 1, "lengths resets projection layer_norm", F32, kernels=True),
    case(5, 5, 72, 1, "projection", BF16, kernels=True),
    case(3, 1200, 768, 2, "lengths", BF16),
    case(3, 200, 1500, 1, "", TF32),
    # So many gates that each step adds its product to the 16-bit ones.
    case(3, 1200, 768, 2, "", BF16),
    case(5, 1100, 1002, 1, "bare", F16),
]


@pytest.mark.cuda
@pytest.mark.parametrize(SIZES, GPU_PATHS)
def test_gpu_paths(steps, batch, width, directions, features, dtype):
    check("cuda", steps, batch, width, directions, features, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize(SIZES, [case(*path.values) for path in GPU_PATHS])
def test_portable_gpu_paths(steps, batch, width, directions, features, dtype):
    with portable_kernels():
        check("cuda", steps, batch, width, directions, features, dtype)


# On a GPU, the first is one block's work and the second a group's.
both_widths = pytest.mark.parametrize("width", [8, 136])


@both_widths
@pytest.mark.parametrize("features", ["lengths", EVERYTHING])
def test_nan_in_the_padding_reaches_nothing(device, width, features):
    clean = place(layer_arguments(STEPS, 8, width, features, 2), device, F32)
    padding = torch.arange(STEPS, device=device)[:, None, None] >= clean["lengths"][:, None]
    results = run(clean | {"input": clean["input"].masked_fill(padding, torch.nan)})
    assert_all_finite(results)
    assert_all_near(results, run(clean))
    for name in "output 0", "gradient 1 for input", "gradient 2 for input":
        assert not results[name].masked_select(padding).any(), name


@both_widths
def test_nan_stays_in_its_row_and_ends_at_a_reset(device, width):
    arguments = place(layer_arguments(STEPS, 3, width, "resets"), device, F32)
    arguments["resets"].zero_()[7, 1] = True
    arguments["input"][2, 1, 0] = torch.nan
    expected = torch.zeros(STEPS, 3, dtype=torch.bool)
    expected[2:7, 1] = True
    assert_identical(torchops.lstm_layer(**arguments)[0].isnan().any(2), expected)


@both_widths
def test_lengths_may_be_int32_and_on_the_cpu(device, width):
    arguments = place(layer_arguments(STEPS, 5, width, "lengths", 2), device, F32)
    for lengths in arguments["lengths"].int(), arguments["lengths"].cpu():
        assert_identical(run(arguments | {"lengths": lengths}, order=1), run(arguments, order=1))


@pytest.mark.parametrize("length", [-1, 5, 2**32 + 1])
def test_a_length_out_of_range_on_the_cpu(device, length):
    arguments = place(layer_arguments(4, 2, 3, ""), device)
    with pytest.raises(ValueError, match=rf"lstm_layer.*lengths.*{length}"):
        torchops.lstm_layer(**arguments, lengths=torch.tensor([4, length]))


def run_past_the_last_step():
    arguments = place(layer_arguments(STEPS, 2, 8, ""), "cuda", F32)
    torchops.lstm_layer(**arguments, lengths=torch.tensor([1, STEPS + 1], device="cuda"))
    torch.cuda.synchronize()


@pytest.mark.cuda
def test_a_length_out_of_range_on_the_gpu():
    assert "device-side assert" in run_in_own_process(run_past_the_last_step).stderr


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_requires_a_gradient_is_refused(name):
    arguments = layer_arguments(3, 2, 4, "dropout zoneout")
    arguments[name].requires_grad_()
    with pytest.raises((ValueError, RuntimeError), match=name):
        torchops.lstm_layer(**arguments)


@half_dtypes
def test_autocast_lowers_all_but_float64(device, dtype):
    sample = layer_arguments(STEPS, 3, 8, EVERYTHING, 2)
    narrow = place(sample, device, dtype)
    wide, double = place(narrow, device, F32), place(narrow, device, F64)
    with torch.autocast(device.type, dtype):
        lowered = torchops.lstm_layer(**wide | {"input": narrow["input"]})
        kept = torchops.lstm_layer(**double)
    assert_identical(lowered, torchops.lstm_layer(**narrow))
    assert_identical(kept, torchops.lstm_layer(**double))


@pytest.mark.cuda
@pytest.mark.parametrize("features", ["", "projection"])
def test_tf32_follows_cudnns_switch_and_not_that_of_matrix_products(features):
    arguments = place(layer_arguments(STEPS, 32, 128, features, inputs=128), "cuda", F32)
    results = {}
    for switches in itertools.product((False, True), repeat=2):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = switches
        results[switches] = run(arguments)
        assert torch.backends.cuda.matmul.allow_tf32 == switches[1]
    for allowed in False, True:
        assert_identical(results[allowed, True], results[allowed, False])
    assert not torch.equal(results[True, False]["output 0"], results[False, False]["output 0"])


def in_pieces(input, hidden, cell, **weights):
    outputs = []
    for piece in input.split(10_000):
        output, hidden, cell = torchops.lstm_layer(piece, hidden, cell, **weights)
        outputs.append(output)
    return torch.cat(outputs), hidden, cell


@pytest.mark.parametrize(
    ("device", "width"),
    [("cpu", 4), *(pytest.param("cuda", width, marks=pytest.mark.cuda) for width in (8, 136))],
)
def test_70_000_steps_are_seven_times_10_000(device, width):
    arguments = place(layer_arguments(70_000, 2, width, "", inputs=4), device, F32)
    expected = derivatives(in_pieces, arguments)
    for name, value in run(arguments).items():
        # The weights' gradients are long sums, which the pieces add up in another order.
        assert (value - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def check_repeated_rows(device, steps, width, dtype, repeats, order):
    """Seven rows are repeated along the batch, and each repeat must give their results."""
    few = place(layer_arguments(steps, 7, width, "", inputs=8), device, dtype)
    many = few | {name: few[name].repeat(1, repeats, 1) for name in ("input", "hidden", "cell")}
    options = {"order": order, "probe": lambda like, seed: like}
    options["constant"] = ("weight_ih", "weight_hh", "bias")
    expected = run(few, **options)
    for name, value in run(many, **options).items():
        # Another batch may take another kernel, whose rounding then adds up over the steps.
        slack = steps * torch.finfo(dtype).eps * expected[name].abs().max().item()
        assert_near(value[:, :7], expected[name], f"start of {name}", slack)
        assert_near(value[:, -7:], expected[name], f"end of {name}", slack)


@pytest.mark.parametrize("dtype", [F64, F32], ids=short_name)
def test_batch_of_70_000(device, dtype):
    steps = STEPS if device.type == "cuda" else 2
    check_repeated_rows(device, steps, 2, dtype, repeats=10_000, order=2)


@large
def test_more_than_2_to_the_31_gates(roomy_gpu):
    repeats = 2**31 // (STEPS * 7 * 4 * 64) + 2
    check_repeated_rows(roomy_gpu, STEPS, 64, F16, repeats, order=1)


@pytest.mark.cuda
@on_both_gpu_paths
@pytest.mark.parametrize("widths", [(1024, 1024), (512, 128), (768, 256)], ids=short_name)
def test_two_streams_beside_a_large_product_neither_hang_nor_differ(hardware, widths):
    """Blocks that wait for each other deadlock if other work keeps some of them from starting."""
    samples = [
        place(layer_arguments(200, 16, width, "", directions, inputs=32), "cuda", BF16)
        for directions, width in enumerate(widths, 1)
    ]
    matrix = torch.randn(8192, 8192, device="cuda", dtype=BF16)
    busy, *streams = (torch.cuda.Stream() for _ in range(3))
    with hardware():
        expected = [run(sample, probe=cosine) for sample in samples]
        torch.cuda.synchronize()
        outcomes = []
        for _, position in itertools.product(range(4), range(2)):
            with torch.cuda.stream(busy):
                for _ in range(8):
                    torch.mm(matrix, matrix)
            with torch.cuda.stream(streams[position]):
                outcomes.append((run(samples[position], probe=cosine), expected[position]))
        torch.cuda.synchronize()
    for actual, alone in outcomes:
        assert_identical(actual, alone)


@pytest.mark.cuda
@both_widths
def test_a_graph_of_the_persistent_kernels_can_be_replayed_again_and_again(width):
    """What blocks tell each other in one replay must not be taken for news in the next."""
    static = place(layer_arguments(STEPS, 9, width, "lengths", 2), "cuda", F16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(static, probe=cosine)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(static, probe=cosine)
    for _ in range(3):
        static["input"].normal_()
        graph.replay()
        assert_all_near(captured, run(static, probe=cosine))
