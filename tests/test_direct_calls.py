"""Plain arguments take a short way to the dispatcher, which must act as PyTorch's own does."""

import sys
import weakref

import numpy as np
import pytest
import torch
from support.accuracy import assert_identical
from table import every_operator
from torch.overrides import TorchFunctionMode

import torchops

ops = torch.ops.torchops


class Watching(TorchFunctionMode):
    """A mode sends every call the general way."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def general(name):
    return torch._C._jit_get_operation(f"torchops::{name}")[0]


def outcome(function, args, kwargs):
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error).partition("\n")[0]
    return type(result), repr(result)


@every_operator
def test_both_ways_give_the_same_results(operator):
    arguments = operator.arguments("cpu")
    assert_identical(getattr(ops, operator.name)(**arguments), general(operator.name)(**arguments))


IMAGE = torch.arange(32.0).view(1, 2, 4, 4)
ODD_VALUES = [2, 2.0, -1, True, None, "2", "é", 2**70, (), (2,), [2, 2], (2, 2.0), (2, True)]
ODD_VALUES += [np.int64(2), np.float32(2), torch.tensor(2), torch.Size([2, 2]), [IMAGE], IMAGE]
CALLS = {
    "max_pool2d": ((IMAGE, 2, 2, 0, 1, False), {"ties": "all"}),
    "max_pool2d_with_indices": ((IMAGE,), {"kernel_size": 2}),
    "max_pool_grad_grad": ((IMAGE, IMAGE[..., 1::2, 1::2], IMAGE, 2), {}),
    "mask_fill": ((IMAGE, IMAGE, 2), {"value": 0.5}),
    "unflatten": ((IMAGE[0], (2, 2)), {}),
    "channel_affine": ((IMAGE, None, None, "mish"), {}),
    "scale_add": ((IMAGE,), {"beta": 1.0, "alpha": 3.0}),
    "has_nonfinite": (([IMAGE, IMAGE],), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_ways_agree_on_odd_arguments(name):
    args, kwargs = CALLS[name]
    calls = [(args, kwargs), (args[:-1], kwargs), ((*args, *kwargs.values()), {})]
    calls += [((*args, *kwargs.values()), kwargs), (args, kwargs | {"unknown": 1})]
    for value in ODD_VALUES:
        calls += [((*args[:n], value, *args[n + 1 :]), kwargs) for n in range(len(args))]
        calls += [(args, kwargs | {key: value}) for key in kwargs]
    for call in calls:
        assert outcome(getattr(ops, name), *call) == outcome(general(name), *call), call


def test_modes_and_subclasses_see_the_call():
    class Tagged(torch.Tensor):
        pass

    with Watching() as mode:
        torchops.suppress(IMAGE, 0.5)
    assert mode.seen == [ops.suppress.default]
    assert type(ops.suppress(IMAGE.as_subclass(Tagged), 0.5)) is Tagged


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_still_finds_the_operators():
    def halve(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.torchops.scale_add(x, 0.5, 0.0)

    assert_identical(torch.jit.script(halve)(IMAGE), IMAGE / 2)
    assert_identical(torch.jit.trace(halve, IMAGE + 1)(IMAGE), IMAGE / 2)


def test_a_call_keeps_no_references():
    x = torch.randn(3)
    before = sys.getrefcount(x)
    results = [weakref.ref(tensor) for tensor in (*ops.l2_error(x, x), ops.has_nonfinite([x]))]
    with pytest.raises(ValueError, match="shape"):
        ops.l2_error(x, IMAGE)
    assert sys.getrefcount(x) == before
    assert all(result() is None for result in results)
