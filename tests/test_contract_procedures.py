"""The promises that apply to operators without derivatives, which may update their arguments."""

import pytest
import torch
from support import tensors
from support.accuracy import assert_identical
from support.procedures import all_tensors, assert_same_effect, copy_to, map_all
from table.darknet import PROCEDURES
from torch.utils._pytree import tree_flatten_with_path, tree_map

every_procedure = pytest.mark.parametrize("procedure", PROCEDURES, ids=str)
every_updating_procedure = pytest.mark.parametrize(
    "procedure", [procedure for procedure in PROCEDURES if procedure.name.endswith("_")], ids=str
)
LAYOUTS = [
    tensors.strided,
    tensors.padded_rows,
    tensors.transposed,
    tensors.channels_last,
    tensors.misaligned,
]


def sample(procedure, device, dtype=torch.float32, batch=3, size=8):
    return copy_to(procedure.sample(batch, size), device, dtype)


def check(procedure, arguments, function=None):
    assert_same_effect(function or procedure.function, procedure.formula, arguments)


def with_one_changed(arguments, transform):
    """(name, arguments) with each tensor in turn transformed."""
    for path, chosen in tree_flatten_with_path(arguments)[0]:
        if torch.is_tensor(chosen):
            yield (
                path[0].key,
                tree_map(lambda x, c=chosen: transform(x) if x is c else x, arguments),
            )


@pytest.mark.kernels
@every_procedure
@tensors.every_dtype
def test_values(procedure, device, dtype):
    check(procedure, sample(procedure, device, dtype, size=37))


@every_procedure
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(procedure, device, layout):
    arguments = sample(procedure, device)
    check(procedure, map_all(layout, arguments))
    for _, mixed in with_one_changed(arguments, layout):
        check(procedure, mixed)


@every_procedure
@pytest.mark.parametrize("batch", [0, 1, 70_000])
def test_smallest_and_largest_batches(procedure, device, batch):
    check(procedure, sample(procedure, device, batch=batch, size=1))


@every_procedure
def test_inference_mode_and_autocast(procedure, device):
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        check(procedure, sample(procedure, device))


@every_procedure
def test_opcheck(procedure, device):
    operator = getattr(torch.ops.torchops, procedure.name).default
    outcome = torch.library.opcheck(operator, (), sample(procedure, device))
    assert set(outcome.values()) == {"SUCCESS"}


@every_procedure
def test_compiles_once_for_all_sizes(procedure, device):
    torch.compiler.reset()
    compiled = torch.compile(procedure.function, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, batch, size in [("default", 3, 5), ("fail_on_recompile", 4, 7)]:
        with torch.compiler.set_stance(stance):
            check(procedure, sample(procedure, device, batch=batch, size=size), compiled)


@pytest.mark.cuda
@every_procedure
def test_cuda_graph_capture(procedure):
    static, graph = sample(procedure, "cuda"), torch.cuda.CUDAGraph()
    procedure.function(**sample(procedure, "cuda"))
    with torch.cuda.graph(graph):
        result = procedure.function(**static)

    def replay(**arguments):
        graph.replay()
        return result

    for _ in range(2):
        check(procedure, static, replay)


@every_procedure
def test_wrong_types_are_refused_before_anything_changes(procedure, device):
    arguments = sample(procedure, device)
    before = copy_to(all_tensors(arguments), device)
    for name, wrong in with_one_changed(arguments, lambda x: x.to(torch.int16)):
        with pytest.raises((TypeError, RuntimeError), match=rf"{procedure.name}.*\b{name}\b"):
            procedure.function(**wrong)
    assert_identical(all_tensors(arguments), before)


@every_procedure
def test_mixed_devices_are_refused(procedure, device):
    arguments = sample(procedure, device)
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    for _, wrong in list(with_one_changed(arguments, lambda x: x.to(elsewhere)))[1:]:
        with pytest.raises((ValueError, RuntimeError), match=r"(?i)device|cpu"):
            procedure.function(**wrong)


@every_updating_procedure
def test_autograd_notices_that_a_saved_tensor_has_changed(procedure, device):
    arguments = sample(procedure, device)
    weight = torch.ones((), device=device, requires_grad=True)
    product = weight * all_tensors(arguments)[0]
    procedure.function(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@every_updating_procedure
def test_an_expanded_tensor_cannot_be_updated(procedure, device):
    _, arguments = next(with_one_changed(sample(procedure, device), tensors.expanded))
    with pytest.raises((ValueError, RuntimeError), match=r"overlap|expanded|memory location"):
        procedure.function(**arguments)
