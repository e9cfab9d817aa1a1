"""Every operator and module is reachable, documented, and in the table."""

import copy
import inspect
import pickle

import pytest
import torch
from support.accuracy import assert_identical
from table import OPERATORS, every_module, every_operator
from table.darknet import PROCEDURES

import torchops


def test_every_public_operator_is_in_the_table():
    registered = {
        name.removeprefix("torchops::").partition(".")[0].removesuffix("_with_indices")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torchops::") and not name.startswith("torchops::_")
    }
    assert registered == {operator.name for operator in OPERATORS + PROCEDURES}


@pytest.mark.parametrize("operator", OPERATORS + PROCEDURES, ids=str)
def test_function_is_exported_typed_and_documented(operator):
    function = getattr(torchops, operator.name)
    signature = inspect.signature(function)
    assert operator.name in torchops.__all__
    assert inspect.getdoc(function)
    assert signature.return_annotation is not signature.empty
    for parameter in signature.parameters.values():
        assert parameter.annotation is not parameter.empty, parameter.name


@every_operator
def test_torch_ops_takes_the_same_arguments(operator):
    arguments = operator.arguments("cpu")
    through_ops = getattr(torch.ops.torchops, operator.name)(**arguments)
    assert_identical(through_ops, operator.function(**arguments))


@every_module
def test_module_is_exported_and_documented(entry):
    assert entry.name in torchops.__all__
    assert getattr(torchops, entry.name).__doc__


@every_module
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))],
    ids=["deepcopy", "pickle"],
)
def test_module_can_be_copied(entry, duplicate):
    module, inputs = entry.build("cpu")
    twin = duplicate(module)
    assert repr(twin) == repr(module)
    assert_identical(twin(*inputs), module(*inputs))
