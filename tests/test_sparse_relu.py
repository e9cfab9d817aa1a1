import pytest
import torch
from formulas import lstm as formulas
from support.accuracy import assert_all_finite, assert_matches_formula, assert_near, assert_values
from support.derivatives import derivatives
from support.tensors import DTYPES, case, every_dtype, normal, place
from table.lstm import sparse_relu_arguments

import torchops

WIDTHS = (1, 2, 3, 8, 31, 32, 64, 100, 256, 257, 512, 1000, 1024, 2048, 2050, 4096, 4099, 8192)
WIDTHS += (8200, 16_384, 32_768, 32_771, 70_000)


def sweep():
    for number, width in enumerate(WIDTHS):
        many = max(min(40_000 // width, 3001), 2)
        for turn, dtype in enumerate(DTYPES):
            slot = (number + turn) % 4
            rows = [(many // 8 + 2,), (many,), (), (2, 1)][slot]
            yield case(rows, width, turn % 2 == number // 4 % 2, dtype, kernels=slot == 0)


@pytest.mark.parametrize(("rows", "width", "tensor_alpha", "dtype"), list(sweep()))
def test_shapes(device, rows, width, tensor_alpha, dtype):
    arguments = sparse_relu_arguments(rows, width)
    if not tensor_alpha:
        arguments["alpha"] = arguments["alpha"].item()
    arguments = place(arguments, device, dtype, float32=["alpha"])
    assert_matches_formula(torchops.sparse_relu, formulas.sparse_relu, arguments)


@pytest.mark.cuda
@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize(("rows", "width"), [(3, 300_001), (1, 1_100_000)])
def test_a_few_rows_that_the_whole_gpu_shares(dtype, rows, width):
    arguments = place(sparse_relu_arguments((rows,), width), "cuda", dtype, float32=["alpha"])
    assert_matches_formula(torchops.sparse_relu, formulas.sparse_relu, arguments)


@pytest.mark.parametrize("alpha", [0.0, -0.5, 3.0])
def test_any_alpha(device, alpha):
    arguments = place({"x": normal(4, 50), "alpha": alpha}, device)
    assert_matches_formula(torchops.sparse_relu, formulas.sparse_relu, arguments)


def test_known_answer(device):
    x = torch.tensor([1.0, 2.0, 3.0, 6.0], device=device, requires_grad=True)
    y = torchops.sparse_relu(x)
    assert_values(y, [0, 0, 0, 1.12917])
    assert_values(torch.autograd.grad(y.sum(), x)[0], [0.01726, -0.11637, -0.25, 0.34911])


@every_dtype
@pytest.mark.parametrize("width", [7, 1000, 20_000])
def test_constant_rows_give_zeros_and_finite_gradients(device, dtype, width):
    rows = torch.tensor([[0.0], [0.1], [-0.7], [1 / 3], [10_000.0]]).repeat(1, width)
    arguments = place({"x": rows, "alpha": torch.tensor(0.5)}, device, dtype)
    results = derivatives(torchops.sparse_relu, arguments, order=3)
    assert not results["output 0"].any()
    assert_all_finite(results)


@pytest.mark.parametrize("width", [50, 4096, 70_000])
def test_rows_with_a_large_mean(device, width):
    """A variance taken as mean(x^2) - mean(x)^2 would lose most of its digits here."""
    x = (normal(3, width) + 1000).float()
    assert_near(torchops.sparse_relu(x.to(device)), formulas.sparse_relu(x.double()), slack=1e-3)


def test_a_schedule_for_alpha_needs_no_recompiling():
    torch.compiler.reset()
    compiled = torch.compile(torchops.sparse_relu, backend="aot_eager", fullgraph=True)
    x = normal(3, 20)
    compiled(x, x.new_tensor(1.0))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(compiled(x, x.new_tensor(0.25)), formulas.sparse_relu(x, 0.25))
