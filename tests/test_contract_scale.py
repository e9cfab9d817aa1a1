"""Every operator handles batches past CUDA's grid limit, and tensors past 32-bit indices.

A few problems are repeated along the batch, so each repeat must give the results of those few.
"""

import torch
from support.accuracy import assert_near
from support.derivatives import derivatives
from support.tensors import as_tuple, large, tensors_in
from table import operators_promising

PROBLEMS = 7


def repeated(operator, arguments, size, repeats):
    other_batch = operator.sample(PROBLEMS + 1, size)
    return arguments | {
        name: value.expand(repeats, *value.shape).flatten(0, 1)
        for name, value in tensors_in(arguments).items()
        if value.shape != other_batch[name].shape
    }


def check_both_ends(operator, arguments, size, repeats, order):
    batch = repeated(operator, arguments, size, repeats)
    shared = [name for name, value in batch.items() if value is arguments[name]]
    # Sending each result back as its own gradient takes no memory, and repeats with the batch.
    options = {"constant": (*operator.constant, *shared), "probe": lambda like, seed: like}
    expected = derivatives(operator.function, arguments, order=order, **options)
    for name, value in derivatives(operator.function, batch, order=order, **options).items():
        assert len(value) == PROBLEMS * repeats, name
        assert_near(value[:PROBLEMS], expected[name], f"start of {name}")
        assert_near(value[-PROBLEMS:], expected[name], f"end of {name}")


@operators_promising("any_batch")
def test_batch_of_70_000(operator, device):
    arguments = operator.arguments(device, batch=PROBLEMS, size=1)
    check_both_ends(operator, arguments, size=1, repeats=10_000, order=2)


@large
@operators_promising("any_batch")
def test_more_than_2_to_the_31_elements(operator, roomy_gpu):
    size = 64
    arguments = operator.arguments(roomy_gpu, torch.bfloat16, batch=PROBLEMS, size=size)
    everything = [*tensors_in(arguments).values(), *as_tuple(operator.function(**arguments))]
    repeats = 2**31 // max(tensor.numel() for tensor in everything) + 2
    check_both_ends(operator, arguments, size, repeats, order=1)
