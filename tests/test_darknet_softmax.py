"""The grouped softmax, the tree softmax and WordTree."""

import random
from functools import partial

import pytest
import torch
from formulas import darknet as formulas
from support.accuracy import (
    assert_all_finite,
    assert_identical,
    assert_matches_formula,
    assert_near,
    assert_values,
)
from support.derivatives import derivatives
from support.layers import LAYOUTS, check_forward_mode, check_laid_out, sweep
from support.process import run_in_own_process
from support.tensors import DTYPES, every_dtype, normal, place, uniform
from table.darknet import PARENTS, bounds_of

import torchops

F64, F32, F16, BF16 = DTYPES
# (shape, dim, groups)
GROUPED = [
    ((1, 9000, 3, 5), 1, 2),
    ((5, 12), 1, 3),
    ((2, 255, 3, 5), 1, 3),
    ((3, 1000), -1, 1),
    ((2, 9001), 1, 1),
    ((2, 16, 4, 4), 1, 2),
    ((1,), 0, 1),
    ((7, 6), 1, 6),
    ((66, 5), 0, 2),
    ((1, 3, 19, 19), 1, 1),
    ((2, 3, 80, 13), 2, 1),
    ((2, 1, 13, 13), -1, 1),
    ((300, 64), 1, 2),
    ((3, 4096), 1, 2),
    ((150, 255), 1, 3),
    ((70, 7), 1, 1),
    ((9, 383), 1, 1),
    ((2, 192, 37), 1, 1),
    ((2, 193, 3), 1, 1),
    ((1, 70_000), 1, 1),
    ((2, 300_001), 1, 1),
    *[((2, length, 3, 11), 1, 1) for length in (2, 4, 6, 7, 12, 13, 384, 385, 1024, 1025)],
    ((2, 85, 8, 8), 1, 1),
    ((70, 85, 3), 1, 1),
    ((5, 20, 13, 13), 1, 1),
    *[((300, length), 1, 1) for length in (2, 3, 5, 6, 13)],
]
GROUP_SIZES = {
    "small": [3, 2, 1, 4, 2],
    "uneven": [4, 1, 149, 2, 2, 33, 1, 32, 7, 64, 3, 31],
    "many": random.Random(0).choices([1, 2, 2, 2, 3, 3, 4, 5, 7, 12, 40], k=300),
    "huge": [2, 60_000, 3],
    "past a tile": [191, 1, 192, 193, 2, 96, 97, 5],
    "one": [37],
    "singles": [1] * 40,
}
# (tree, the sizes before the nodes' dimension, those after it, log)
TREES = [
    ("small", (5,), (), False),
    ("uneven", (3,), (), True),
    ("uneven", (2,), (3, 5), False),
    ("many", (3,), (), False),
    ("many", (70,), (), True),
    ("past a tile", (35,), (), False),
    ("huge", (1,), (), True),
    ("small", (2,), (13, 13), True),
    ("small", (700,), (), False),
    ("many", (1,), (2, 4), True),
    ("one", (), (), False),
    ("singles", (), (3,), True),
]
TREE_TEXT = "animal -1\nplant -1\ncat 0\ndog 0\nfern 1\n"

with_and_without_log = pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])


def tree_of(group_sizes):
    """Each group after the first hangs from the next node that has no children yet."""
    return torchops.WordTree([n - 1 for n, size in enumerate(group_sizes) for _ in range(size)])


def tree_pair(tree, **settings):
    formula = partial(formulas.tree_softmax, bounds=bounds_of(tree.group_sizes), **settings)
    return partial(torchops.tree_softmax, tree=tree, **settings), formula


def softmaxes(device, temperature):
    """Each form, over dimension 1 of 12 values."""
    settings, tree = {"dim": 1, "temperature": temperature}, tree_of([4, 4, 4]).to(device)
    yield partial(torchops.softmax, groups=3, **settings)
    yield partial(torchops.tree_softmax, tree=tree, **settings)


def read(tmp_path, text):
    path = tmp_path / "words.tree"
    path.write_bytes(text.encode())
    return torchops.WordTree.read(path)


@pytest.mark.parametrize(("shape", "dim", "groups", "layout", "dtype"), list(sweep(GROUPED, 5)))
def test_softmax_shapes(device, shape, dim, groups, layout, dtype):
    x = 2 * normal(*shape)
    # The largest probability sets the tolerance, so that of a long row must not be tiny.
    x.view(-1)[::997] += 6
    arguments = {"x": x, "dim": dim, "groups": groups, "temperature": 0.5 if groups > 1 else 1.0}
    check_laid_out("softmax", arguments, device, layout, dtype)


@pytest.mark.parametrize(
    ("name", "before", "after", "log", "layout", "dtype"), list(sweep(TREES, 5))
)
def test_tree_softmax_shapes(device, name, before, after, log, layout, dtype):
    tree = tree_of(GROUP_SIZES[name]).to(device)
    x = LAYOUTS[layout](2 * normal(*before, len(tree), *after)).to(device, dtype)
    assert_matches_formula(*tree_pair(tree, dim=len(before), temperature=2.0, log=log), {"x": x})


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("shape", [(2, 3001, 7), (3, 1100, 400)], ids=str)
def test_long_columns_that_rise_and_are_masked(device, dtype, shape):
    x = normal(*shape) + torch.linspace(-200, 0, shape[1])[:, None]
    x[:, : shape[1] // 2, ::2] = -torch.inf
    x[0, :, 1], x[0, 5, 3], x[1, -1, 4] = -torch.inf, torch.nan, torch.inf
    arguments = place({"x": x, "dim": 1}, device, dtype)
    assert_matches_formula(torchops.softmax, formulas.softmax, arguments, order=1)
    x[0, :, 1], x[0, 5, 3], x[1, -1, 4] = 0, 0, 0
    assert_matches_formula(
        torchops.softmax, formulas.softmax, place({"x": x, "dim": 1}, device, dtype)
    )


def test_log_form_to_third_order_and_in_forward_mode(device):
    pair = tree_pair(torchops.WordTree(PARENTS).to(device), dim=-2, temperature=0.5, log=True)
    arguments = place({"x": normal(2, len(PARENTS), 3)}, device)
    assert_matches_formula(*pair, arguments, order=3)
    check_forward_mode(*pair, arguments)


def test_known_answers(device):
    x = torch.tensor([1.0, 3.0, 1.0, 1.0], device=device).log()
    assert_values(torchops.softmax(x, 0), [1 / 6, 1 / 2, 1 / 6, 1 / 6])
    assert_values(torchops.softmax(x, 0, groups=2, temperature=0.5), [0.1, 0.9, 0.5, 0.5])
    # The tree stays on the CPU, whichever device x is on.
    assert_values(torchops.tree_softmax(x, tree_of([3, 1]), 0), [0.2, 0.6, 0.2, 1])


@every_dtype
@pytest.mark.parametrize("magnitude", [1, 1000, None], ids=["1", "1000", "largest"])
def test_a_temperature_of_a_thousandth_is_finite(device, dtype, magnitude):
    ranks = torch.rand(9, 3, 4).argsort(2)
    x = ((ranks - 1.5) / 4).flatten(1).to(device, dtype) * (magnitude or torch.finfo(dtype).max)
    for function in softmaxes(device, 0.001):
        results = derivatives(function, {"x": x})
        assert_all_finite(results)
        assert_near(results["output 0"], (ranks == 3).flatten(1).double())


@pytest.mark.parametrize("dim", [0, 1])
def test_the_highest_temperature_gives_equal_shares(device, dim):
    x = 1e38 * uniform(7, 7).to(device, F32)
    assert_near(torchops.softmax(x, dim, temperature=1e300), torch.full((7, 7), 1 / 7))


def test_each_group_is_scaled_by_its_own_maximum(device):
    x = torch.tensor([1e4, -1e4, 0], device=device).repeat_interleave(4)[None]
    for function in softmaxes(device, 1.0):
        assert_values(function(x), [[0.25] * 12])


def test_the_log_form_stays_finite_where_the_probability_underflows(device):
    x = torch.tensor([0.0, -500.0], device=device)
    results = derivatives(tree_pair(tree_of([2]), dim=0, log=True)[0], {"x": x})
    assert_all_finite(results)
    assert_values(results["output 0"], [0, -500])


def test_a_tree_of_another_length_is_refused(device):
    with pytest.raises((ValueError, RuntimeError), match=r"tree_softmax.*\b12\b"):
        torchops.tree_softmax(torch.ones(2, 11, device=device), torchops.WordTree(PARENTS), 1)


@pytest.mark.parametrize("bounds", [[1, 6], [0, 5], [0, 7], [0, 4, 2, 6], [0, -1, 6]], ids=str)
def test_bad_bounds_are_refused_on_the_cpu(bounds):
    with pytest.raises((ValueError, IndexError, RuntimeError), match="bounds"):
        torch.ops.torchops.tree_softmax(torch.ones(2, 6), torch.tensor(bounds).int(), 1)


def use_bad_bounds_on_the_gpu():
    bounds = torch.tensor([0, 70_000, 6], dtype=torch.int32, device="cuda")
    torch.ops.torchops.tree_softmax(torch.ones(2, 6, device="cuda"), bounds, 1)
    torch.cuda.synchronize()


@pytest.mark.cuda
def test_bad_bounds_trip_an_assertion_on_the_gpu():
    assert "device-side assert" in run_in_own_process(use_bad_bounds_on_the_gpu).stderr


@with_and_without_log
@pytest.mark.parametrize(
    "parents", [PARENTS, [-1], list(range(-1, 18))], ids=["bushy", "root", "chain"]
)
def test_absolute_probabilities(device, parents, log):
    absolute = torchops.WordTree(parents).to(device).absolute
    formula = partial(formulas.absolute, parents=parents)
    for shape, options in [((3, len(parents)), {}), ((2, len(parents), 3, 2), {"dim": 1})]:
        conditional = uniform(*shape, low=0.5, high=1)
        conditional.view(-1)[0] = 0
        arguments = {"conditional": -conditional if log else conditional, "log": log, **options}
        assert_matches_formula(absolute, formula, place(arguments, device))


def test_separated_siblings_form_separate_groups():
    tree = torchops.WordTree([-1, -1, 0, 0, 1, 0, -1])
    assert tree.group_sizes == [2, 2, 1, 1, 1]
    assert_identical(tree.bounds, bounds_of(tree.group_sizes))


def test_the_module_follows_its_device_and_stores_nothing(device):
    tree = torchops.WordTree(PARENTS)
    module = torchops.TreeSoftmax(tree, 1, temperature=0.5, log=True).to(device, F64)
    assert {buffer.device.type for buffer in module.buffers()} == {device.type}
    assert module.state_dict() == {}
    x = normal(2, len(PARENTS))
    assert_near(module(x.to(device)), tree_pair(tree, dim=1, temperature=0.5, log=True)[1](x))


@pytest.mark.parametrize(
    "text",
    [
        TREE_TEXT,
        TREE_TEXT.rstrip(),
        "\ufeff" + TREE_TEXT.replace("\n", "\r\n"),
        "\n" + TREE_TEXT.replace(" ", " \t ").replace("\n", " \n\n  "),
    ],
    ids=["clean", "no_final_newline", "bom_and_crlf", "spaces_and_blank_lines"],
)
def test_reading(tmp_path, text):
    tree = read(tmp_path, text)
    assert list(tree.names) == ["animal", "plant", "cat", "dog", "fern"]
    assert (len(tree), tree.parents, tree.group_sizes) == (5, [-1, -1, 0, 0, 1], [2, 2, 1])


@pytest.mark.parametrize("line", ["cat 2", "cat 1", "cat -2", "cat 99", "cat", "cat one"])
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(ValueError, match=r"(line |:)3\b"):
        read(tmp_path, f"animal -1\n\n{line}\ndog 0\n")


def test_a_tree_in_another_encoding_is_named(tmp_path):
    (tmp_path / "wide.tree").write_text("animal -1\n", "utf-16")
    with pytest.raises(ValueError, match=r"wide\.tree: expected UTF-8"):
        torchops.WordTree.read(tmp_path / "wide.tree")


@pytest.mark.parametrize("parents", [[-1, 2, 0], [0], [-1, -2]], ids=str)
def test_a_parent_that_does_not_come_before_its_child_is_refused(parents):
    with pytest.raises(ValueError, match="parent"):
        torchops.WordTree(parents)


def test_names_of_another_length_are_refused():
    with pytest.raises(ValueError, match="names"):
        torchops.WordTree([-1, 0], ["animal"])


def test_the_tree_of_yolo9000(test_data, device):
    tree = torchops.WordTree.read(test_data / "darknet" / "9k.tree").to(device)
    assert (len(tree), len(tree.group_sizes), max(tree.group_sizes)) == (9418, 1846, 149)
    x = torch.randn(3, len(tree), device=device)
    conditional = assert_matches_formula(*tree_pair(tree, dim=1), {"x": x}, order=1)["output 0"]
    leaves = sorted(set(range(len(tree))) - set(tree.parents))
    assert_values(tree.absolute(conditional)[:, leaves].sum(1), [1, 1, 1])
