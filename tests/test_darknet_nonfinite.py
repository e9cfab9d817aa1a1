"""Finding and replacing NaN and infinities."""

import pytest
import torch
from support.accuracy import assert_identical, assert_values
from support.tensors import DTYPES, channels_last, every_dtype, large, strided

import torchops

BAD_VALUES = (torch.nan, torch.inf, -torch.inf)


@every_dtype
def test_the_extremes_of_a_type_are_finite(device, dtype):
    limits = torch.finfo(dtype)
    values = [limits.max, limits.max, limits.min, limits.tiny / 2, -0.0]
    x = torch.tensor(values * 99, dtype=dtype, device=device)
    flag = torchops.has_nonfinite([x, x[:0]])
    assert (flag.shape, flag.dtype, flag.device) == ((), torch.bool, x.device)
    assert not flag
    assert_identical(torchops.fix_nonfinite_(x.clone()), x)


@pytest.mark.kernels
@every_dtype
def test_one_bad_value_is_found_anywhere(device, dtype):
    x = torch.ones(70_003, dtype=dtype, device=device)[1:]
    for number, position in enumerate([0, 6, 7, 4096, 65_535, 65_536, 70_000, 70_001]):
        x[position] = BAD_VALUES[number % 3]
        assert torchops.has_nonfinite([x]), position
        x[position] = 1
    assert not torchops.has_nonfinite([x])


@pytest.mark.kernels
def test_more_tensors_than_one_launch_takes(device):
    tensors = list(torch.ones(sum(range(1, 401)), device=device).split(list(range(1, 401))))
    assert not torchops.has_nonfinite(tensors)
    for position in (0, 150, 399):
        tensors[position][-1] = torch.nan
        assert torchops.has_nonfinite(tensors), position
        tensors[position][-1] = 1


def test_tensors_of_several_types(device):
    for bad in DTYPES:
        values = {dtype: torch.inf if dtype == bad else 1 for dtype in DTYPES}
        tensors = [torch.full((9,), x, dtype=dtype, device=device) for dtype, x in values.items()]
        assert torchops.has_nonfinite(tensors), bad


def test_memory_between_the_elements_of_a_view_is_left_alone(device):
    view = strided(torch.ones(5, 7, device=device))
    assert not torchops.has_nonfinite([view])
    assert torchops.fix_nonfinite_(view)._base[..., 1].isnan().all()


def test_replacements_count_positions_in_row_major_order(device):
    x = channels_last(torch.tensor([[[[torch.nan, 5]], [[torch.inf, -torch.inf]]]], device=device))
    assert torchops.fix_nonfinite_(x) is x
    assert_values(x.flatten(), [1, 5, 1 / 3, 1 / 4])


@large
def test_more_than_2_to_the_31_elements(roomy_gpu):
    x = torch.ones(2**32 + 3, dtype=torch.bfloat16, device=roomy_gpu)
    assert not torchops.has_nonfinite([x])
    x[-2] = torch.nan
    assert torchops.has_nonfinite([x])
    assert torchops.fix_nonfinite_(x)[-3:].tolist() == [1, 2**-32, 1]
