"""Every operator can be traced: by torch.compile, by torch.export, and on the meta device."""

import pytest
import torch
from support.accuracy import assert_all_near
from support.derivatives import derivatives, named_outputs, with_leaves
from support.recording import record_calls
from support.tensors import as_tuple, channels_last, map_tensors, tensors_in
from table import FAMILIES, every_module, every_operator


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # Sizes that happen to be equal in the first call must not be assumed to stay equal.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


class Bound(torch.nn.Module):
    """An operator with its settings fixed, so that it takes only tensors."""

    def __init__(self, operator):
        super().__init__()
        sample = operator.sample(2, 3)
        self.function = operator.function
        self.settings = {name: sample[name] for name in sample.keys() - tensors_in(sample)}

    def forward(self, tensors):
        return self.function(**tensors, **self.settings)


def gradients(module, tensors, constant):
    return derivatives(lambda **leaves: module(leaves), tensors, order=1, constant=constant)


@every_operator
def test_compiles_once_for_all_sizes(operator, device):
    eager = Bound(operator)
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, batch, size in [("default", 2, 3), ("fail_on_recompile", 5, 7)]:
        tensors = tensors_in(operator.arguments(device, torch.float32, batch=batch, size=size))
        with torch.compiler.set_stance(stance):
            actual = gradients(compiled, tensors, operator.constant)
        assert_all_near(actual, gradients(eager, tensors, operator.constant))


@pytest.mark.parametrize("family", FAMILIES)
def test_inductor(family, device):
    """One graph for a whole family. Inductor also checks the strides that Meta kernels promise."""
    operators = FAMILIES[family].OPERATORS
    calls = [Bound(operator) for operator in operators]
    tensors, constant, keys = {}, [], []
    for operator in operators:
        sample = tensors_in(operator.arguments(device, torch.float32))
        keys.append({name: f"{operator} {name}" for name in sample})
        tensors |= {keys[-1][name]: value for name, value in sample.items()}
        constant += [keys[-1][name] for name in operator.constant if name in sample]

    def run_all(tensors):
        outputs = ()
        for call, names in zip(calls, keys, strict=True):
            outputs += as_tuple(call({name: tensors[key] for name, key in names.items()}))
        return outputs

    compiled = torch.compile(run_all, fullgraph=True, options={"compile_threads": 1})
    # Cached graphs outlive a rebuild of the library, and would hide a change to a backward pass.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        actual = gradients(compiled, tensors, constant)
    assert_all_near(actual, gradients(run_all, tensors, constant))


@every_module
def test_module_compiles(entry):
    module, inputs = entry.build("cpu")
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_all_near(named_outputs(compiled(*inputs)), named_outputs(module(*inputs)))


@every_operator
def test_exports_with_dynamic_shapes(operator):
    module = Bound(operator)
    example = tensors_in(operator.arguments("cpu"))
    shapes = torch.export.ShapesCollection()
    for tensor in example.values():
        shapes[tensor] = [torch.export.Dim.AUTO] * tensor.dim()
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    assert "torch.ops.torchops" in program.graph_module.code
    other = tensors_in(operator.arguments("cpu", batch=5, size=7))
    assert_all_near(named_outputs(program.module()(other)), named_outputs(module(other)))


@every_operator
def test_opcheck(operator, device):
    arguments, _ = with_leaves(operator.arguments(device), operator.constant)
    overload = torch._C._jit_resolve_packet(f"torchops::{operator.name}", **arguments)
    target = getattr(getattr(torch.ops.torchops, operator.name), overload)
    outcome = torch.library.opcheck(target, (), arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@every_operator
def test_internal_operators_match_their_schemas_and_meta_kernels(operator, device):
    arguments = map_tensors(channels_last, operator.arguments(device, torch.bfloat16))
    checks = ("test_schema", "test_faketensor")
    for call in record_calls(operator.function, arguments, operator.constant):
        outcome = torch.library.opcheck(call.operator, call.args, call.kwargs, test_utils=checks)
        assert set(outcome.values()) == {"SUCCESS"}


@every_operator
def test_meta_device(operator):
    def shapes_and_types(device):
        arguments = operator.arguments(device, torch.float16)
        results = derivatives(operator.function, arguments, constant=operator.constant)
        assert {value.device.type for value in results.values()} == {device}
        return {name: (value.shape, value.dtype) for name, value in results.items()}

    assert shapes_and_types("meta") == shapes_and_types("cpu")
