import itertools

import pytest
import torch
from formulas import gauss_newton as formulas
from support.accuracy import assert_matches_formula, assert_values
from support.process import run_in_own_process
from support.tensors import DTYPES, case, normal, padded_rows, place, strided, transposed

import torchops


def sweep():
    shapes = itertools.product((1, 3, 4, 8, 17, 64, 130, 1024), (1, 4, 9))
    for number, (channels, taps) in enumerate(shapes):
        for turn, dtype in enumerate(DTYPES):
            batch = [(), (1,), (3,)][(number + turn) % 3]
            index_dtype = (torch.int32, torch.int64)[(number + turn // 2) % 2]
            small = taps == 4 and turn == number % 4
            yield case(batch, channels, taps, index_dtype, dtype, kernels=small)


@pytest.mark.parametrize(("batch", "channels", "taps", "index_dtype", "dtype"), list(sweep()))
def test_shapes(device, batch, channels, taps, index_dtype, dtype):
    rows, count = 23, 3 + 2000 // (channels + 4)
    arguments = {
        "input": normal(*batch, rows, channels),
        "index": torch.randint(rows, (*batch, count, taps), dtype=index_dtype),
        "weight": normal(*batch, count, taps),
    }
    assert_matches_formula(torchops.warp, formulas.warp, place(arguments, device, dtype))


@pytest.mark.kernels
@pytest.mark.parametrize("layout", [padded_rows, strided, transposed])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("count", [2, 50])
def test_an_input_with_gaps(device, layout, batch, count):
    arguments = {
        "input": layout(normal(*batch, 40, 36).to(device, torch.float32)),
        "index": torch.randint(40, (*batch, count, 4), device=device),
        "weight": normal(*batch, count, 4).to(device, torch.float32),
    }
    assert_matches_formula(torchops.warp, formulas.warp, arguments)


@pytest.mark.parametrize(("count", "taps", "channels"), [(0, 4, 3), (5, 0, 3), (5, 4, 0)])
def test_empty_dimensions(device, count, taps, channels):
    arguments = {
        "input": normal(6, channels),
        "index": torch.zeros(count, taps, dtype=torch.int64),
        "weight": normal(count, taps),
    }
    assert_matches_formula(torchops.warp, formulas.warp, place(arguments, device))


def test_known_answer(device):
    rows = torch.tensor([[1.0, 10.0], [2.0, 20.0], [4.0, 40.0]], device=device)
    index = torch.tensor([[0, 2], [1, 1]], device=device)
    weight = torch.tensor([[0.5, 0.25], [1.0, 2.0]], device=device)
    assert_values(torchops.warp(rows, index, weight), [[1.5, 15], [6, 60]])


@pytest.mark.parametrize("index", [-1, 3, 2**32])
def test_index_out_of_range_on_the_cpu(index):
    with pytest.raises((IndexError, RuntimeError), match=r"warp.*index"):
        torchops.warp(torch.ones(3, 2), torch.tensor([[0, index]]), torch.ones(1, 2))


def warp_past_the_last_row():
    ones = torch.ones(3, 2, device="cuda")
    torchops.warp(ones, torch.full((3, 2), 3, device="cuda"), ones)
    torch.cuda.synchronize()


@pytest.mark.cuda
def test_index_out_of_range_on_the_gpu():
    assert "device-side assert" in run_in_own_process(warp_past_the_last_row).stderr
