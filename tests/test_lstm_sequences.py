"""The LSTM module: all that nn.LSTM does, and what it adds."""

import copy
import itertools
import pickle
import random
from functools import partial

import pytest
import torch
from support.accuracy import (
    assert_all_near,
    assert_identical,
    assert_matches_formula,
    assert_near,
)
from support.derivatives import derivatives, named_outputs
from support.tensors import DTYPES, normal, place, short_name
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

import torchops

F64, F32, F16, BF16 = DTYPES
OPTIONS = {
    "num_layers": (1, 3),
    "bias": (True, False),
    "batch_first": (False, True),
    "bidirectional": (False, True),
    "proj_size": (0, 2),
}
EVERY_SETTING = [
    dict(zip(OPTIONS, values, strict=True)) for values in itertools.product(*OPTIONS.values())
]
DEEP = {"num_layers": 2, "bidirectional": True}
ADDITIONS = {"layer_norm": True, "recurrent_dropout": 0.25, "zoneout": 0.25}


@pytest.fixture(autouse=True)
def _native_reference_and_fresh_compiler(monkeypatch):
    """oneDNN's LSTM has neither every type nor a backward in evaluation mode."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.compiler.reset()


def twins(*sizes, additions=None, **settings):
    """Ours and PyTorch's, in float64 and with the same parameters."""
    theirs = nn.LSTM(*sizes, **settings, dtype=F64)
    ours = torchops.LSTM(*sizes, **settings, **additions or {}, dtype=F64)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def flat(result):
    output, (hidden, cell) = result
    return output.data if isinstance(output, PackedSequence) else output, hidden, cell


def as_function(module, call=lambda run, input, state: run(input, state)):
    """`module` as a function of the tensors that `sample` makes, its parameters included."""

    def function(input, hidden=None, cell=None, **parameters):
        def run(*arguments, **options):
            return functional_call(module, parameters, arguments, options)

        return flat(call(run, input, None if hidden is None else (hidden, cell)))

    return function


def sample(module, steps, *batch, state=True):
    rows = (*batch, steps) if module.batch_first else (steps, *batch)
    arguments = {"input": normal(*rows, module.input_size), **module.state_dict()}
    if state:
        layers = module.num_layers * (1 + module.bidirectional)
        arguments["hidden"] = normal(layers, *batch, module.proj_size or module.hidden_size)
        arguments["cell"] = normal(layers, *batch, module.hidden_size)
    return arguments


def packing(lengths, **options):
    def call(run, input, state):
        packed = pack_padded_sequence(input, lengths, **options)
        output, state = run(packed, state)
        return pad_packed_sequence(output, options["batch_first"])[0], state

    return call


@pytest.mark.parametrize("state", [False, True], ids=["zeros", "state"])
@pytest.mark.parametrize("form", ["batched", "unbatched", "sorted", "unsorted"])
def test_every_combination_matches_nn_lstm_to_second_order(device, form, state):
    rng = random.Random(f"{form} {state}")
    for settings in EVERY_SETTING:
        deep = settings["num_layers"] > 1
        dropout = rng.choice((0, 0.5, 1)) if deep else 0
        modules = twins(rng.randint(1, 9), rng.randint(3, 20), dropout=dropout, **settings)
        longest = 12 if device.type == "cuda" else 3
        steps, batch = rng.randint(1, longest), () if form == "unbatched" else (rng.randint(1, 5),)
        call = ()
        if form.endswith("sorted"):
            lengths = [rng.randint(1, steps) for _ in range(*batch)]
            if form == "sorted":
                lengths.sort(reverse=True)
            options = {"batch_first": settings["batch_first"], "enforce_sorted": form == "sorted"}
            call = (packing(lengths, **options),)
        # Dropout leaves nothing to chance in evaluation, or when it drops everything.
        ours, theirs = (as_function(module.train(dropout != 0.5), *call) for module in modules)
        arguments = sample(modules[0], steps, *batch, state=state)
        dtype = rng.choice((F64, F32))
        try:
            assert_matches_formula(ours, theirs, place(arguments, device, dtype))
        except AssertionError as error:
            raise AssertionError(f"{modules[0]}, {steps} steps of {batch} in {dtype}") from error


def test_parameters_and_attributes_are_nn_lstms():
    for settings in EVERY_SETTING:
        made = []
        for kind in torchops.LSTM, nn.LSTM:
            torch.manual_seed(1)
            made.append(kind(3, 5, dropout=0.5 * (settings["num_layers"] > 1), **settings))
        ours, theirs = made
        ours.flatten_parameters()
        assert list(ours.state_dict()) == list(theirs.state_dict())
        assert_identical(ours.state_dict(), theirs.state_dict())
        assert_identical(ours.all_weights, theirs.all_weights)
        assert repr(ours) == repr(theirs)
        for name in nn.LSTM.__constants__:
            assert getattr(ours, name) == getattr(theirs, name), name


def test_arguments_can_be_given_by_position():
    arguments = (3, 5, 2, False, True, 0.5, True, 4, "meta", F16)
    ours = torchops.LSTM(*arguments)
    assert repr(ours) == repr(nn.LSTM(*arguments))
    assert {(p.device.type, p.dtype) for p in ours.parameters()} == {("meta", F16)}


def test_dropout_between_layers_draws_nn_lstms_masks_on_the_cpu():
    input, results = normal(4, 3, 2), []
    for module in twins(2, 6, 3, dropout=0.5):
        torch.manual_seed(1)
        results.append(named_outputs(flat(module(input))))
    assert_all_near(*results)


def test_an_empty_batch(device):
    ours = torchops.LSTM(3, 5, **DEEP, **ADDITIONS, device=device)
    output, hidden, cell = flat(ours(torch.ones(4, 0, 3, device=device), lengths=[]))
    assert (output.shape, hidden.shape, cell.shape) == ((4, 0, 10), (4, 0, 5), (4, 0, 5))
    assert not torch.autograd.grad(output.sum(), ours.weight_hh_l0)[0].any()


def long_runs():
    yield from (("cpu", 16, dtype) for dtype in (F16, BF16))
    for width, dtype in itertools.product((64, 256, 512), (F32, F16, BF16)):
        yield pytest.param("cuda", width, dtype, marks=pytest.mark.cuda)


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize(("device", "width", "dtype"), list(long_runs()), ids=short_name)
def test_error_after_1000_steps_is_at_most_twice_nn_lstms(device, width, dtype):
    torch.backends.cudnn.allow_tf32 = True
    ours, theirs = twins(width, width)
    arguments = sample(ours, 1000, 16)
    arguments["bias_ih_l0"][width : 2 * width] += 2  # a long memory, in which errors can gather
    arguments = place(arguments, device, dtype)
    exact = derivatives(as_function(theirs), place(arguments, device), order=1)
    errors = []
    for module in ours, theirs:
        results = derivatives(as_function(module), arguments, order=1)
        errors.append({name: (results[name] - exact[name]).norm().item() for name in exact})
    ratios = {name: errors[0][name] / errors[1][name] for name in exact}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", [list, torch.tensor], ids=["list", "tensor"])
def test_lengths_do_what_packing_does(device, batch_first, kind):
    lengths = [2, 5, 1, 4]
    ours, theirs = twins(3, 6, batch_first=batch_first, **DEEP)
    assert_matches_formula(
        as_function(ours, lambda run, *inputs: run(*inputs, lengths=kind(lengths))),
        as_function(theirs, packing(lengths, batch_first=batch_first, enforce_sorted=False)),
        place(sample(ours, 5, 4), device),
    )


def test_a_row_of_no_steps_keeps_its_state(device):
    ours = torchops.LSTM(3, 6, **DEEP, device=device)
    state = tuple(torch.randn(2, 4, 2, 6, device=device))
    output, hidden, cell = flat(ours(torch.ones(5, 2, 3, device=device), state, lengths=[3, 0]))
    assert not output[:, 1].any()
    assert_identical((hidden[:, 1], cell[:, 1]), (state[0][:, 1], state[1][:, 1]))


def stepping(before=lambda step, state: state, after=lambda old, new: new):
    """Runs a module of one direction a step at a time, changing its state around each."""

    def call(run, input, state):
        outputs = []
        for step, row in enumerate(input):
            old = before(step, state)
            state = after(old, run(row[None], old)[1])
            outputs.append(state[0][-1])
        return torch.stack(outputs), state

    return call


def test_resets_zero_every_layers_state_before_a_step(device):
    ours, theirs = twins(3, 6, 2, proj_size=4)
    resets = torch.rand(6, 4) < 0.3
    resets[0, 0] = True

    def reset(step, state):
        return tuple(part * ~resets[step, :, None] for part in state)

    assert_matches_formula(
        as_function(ours, lambda run, *inputs: run(*inputs, resets=resets.to(device))),
        as_function(theirs, stepping(before=reset)),
        place(sample(ours, 6, 4), device),
    )


def test_lengths_and_resets_are_laid_out_like_the_input():
    ours = torchops.LSTM(3, 6, 2, dtype=F64)
    input, resets, lengths = normal(5, 4, 3), torch.rand(5, 4) < 0.4, torch.tensor([3, 5, 4, 0])
    output, hidden, cell = flat(ours(input, lengths=lengths, resets=resets))
    ours.batch_first = True
    transposed = ours(input.transpose(0, 1), lengths=lengths, resets=resets.T)
    assert_identical(flat(transposed), (output.transpose(0, 1), hidden, cell))
    for length in lengths[2], lengths[2:3], [4], 4:
        one_row = flat(ours(input[:, 2], lengths=length, resets=resets[:, 2]))
        for actual, expected in zip(one_row, (output, hidden, cell), strict=True):
            assert_near(actual, expected[:, 2])


@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm_is_a_loop_of_layer_norm_cells(device, bias):
    ours = torchops.LSTM(3, 6, bias=bias, bidirectional=True, layer_norm=True, eps=0.1, dtype=F64)
    for parameter in ours.parameters():
        nn.init.uniform_(parameter, -1, 1)
    step = torchops.LayerNormLSTMCell(3, 6, bias=bias, eps=0.1)

    def walk(input, state, parameters, suffix):
        own = {
            name.removesuffix(suffix): value
            for name, value in parameters.items()
            if name.endswith(suffix)
        }
        if bias:
            own["bias"] = own.pop("bias_ih") + own.pop("bias_hh")
        outputs = []
        for row in input:
            state = functional_call(step, own, (row, state), strict=True)
            outputs.append(state[0])
        return torch.stack(outputs), *state

    def loop(input, hidden, cell, **parameters):
        onward, *first = walk(input, (hidden[0], cell[0]), parameters, "_l0")
        back, *second = walk(input.flip(0), (hidden[1], cell[1]), parameters, "_l0_reverse")
        return torch.cat([onward, back.flip(0)], 2), *map(
            torch.stack, zip(first, second, strict=True)
        )

    assert_matches_formula(as_function(ours), loop, place(sample(ours, 5, 4), device))


def test_layer_norm_starts_as_nn_lstm_with_gains_of_one():
    torch.manual_seed(1)
    expected = nn.LSTM(3, 5, **DEEP).state_dict()
    for suffix in "l0", "l0_reverse", "l1", "l1_reverse":
        expected |= {f"gain_{part}_{suffix}": torch.ones(20) for part in ("ih", "hh")}
        expected |= {f"gain_cell_{suffix}": torch.ones(5), f"bias_cell_{suffix}": torch.zeros(5)}
    torch.manual_seed(1)
    assert_identical(torchops.LSTM(3, 5, **DEEP, layer_norm=True).state_dict(), expected)


def test_recurrent_dropout_drops_the_same_units_at_every_step(device):
    """For one row, that is nn.LSTM with some columns of weight_hh dropped."""
    modules = twins(3, 200, bidirectional=True, additions={"recurrent_dropout": 0.25})
    ours, theirs = (module.to(device) for module in modules)
    input = normal(6, 1, 3).to(device)
    assert_near(ours.eval()(input)[0], theirs(input)[0])
    output = ours.train()(input)[0]
    masks = []
    for name in "weight_hh_l0", "weight_hh_l0_reverse":
        (gradient,) = torch.autograd.grad(output.sum(), getattr(ours, name), retain_graph=True)
        masks.append(gradient.any(0))
        assert masks[-1].double().mean().item() == pytest.approx(0.75, abs=0.12)
        getattr(theirs, name).detach().mul_(masks[-1].double() / 0.75)
    assert not torch.equal(*masks)
    assert_near(output, theirs(input)[0])


def test_zoneout_in_training_keeps_units_at_random(device):
    modules = twins(3, 50, additions={"zoneout": 0.25})
    ours, theirs = (module.to(device) for module in modules)
    input, state = normal(10, 8, 3).to(device), tuple(normal(2, 1, 8, 50).to(device))
    result = flat(ours(input, state))
    kept = (result[0] - torch.cat([state[0], result[0][:-1]])).abs() < 1e-14
    assert kept.double().mean().item() == pytest.approx(0.25, abs=0.04)
    assert not torch.equal(kept[0], kept[1])
    masks = iter(kept)
    loop = stepping(after=lambda old, new: (old[0].where(next(masks), new[0]), new[1]))
    assert_all_near(named_outputs(result), named_outputs(flat(loop(theirs, input, state))))


def test_zoneout_in_evaluation_is_the_expectation(device):
    ours, theirs = twins(3, 6, additions={"zoneout": 0.25})
    loop = stepping(after=lambda old, new: (new[0].lerp(old[0], 0.25), new[1]))
    arguments = place(sample(ours, 5, 4), device)
    assert_matches_formula(as_function(ours.eval()), as_function(theirs, loop), arguments)


@pytest.mark.parametrize("name", ["recurrent_dropout", "zoneout"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_masks_come_from_pytorchs_generator(device, name, packed):
    ours = torchops.LSTM(3, 16, proj_size=8, **DEEP, **{name: 0.5}, device=device)
    input = torch.ones(4, 2, 3, device=device)
    if packed:
        input = pack_padded_sequence(input, [4, 4])
    outputs = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        outputs.append(flat(ours(input))[0].view(4, 2, 16))
    assert_identical(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert not torch.allclose(*outputs[0].unbind(1)), "equal rows got the same mask"


def test_autocast_trains_float32_parameters(device):
    ours = torchops.LSTM(3, 8, **DEEP, zoneout=0.25, device=device).eval()
    input = torch.randn(5, 2, 3, device=device)
    with torch.autocast(device.type, BF16):
        output, state = ours(input)
        output, state = ours(input.bfloat16(), state)
    assert {tensor.dtype for tensor in (output, *state)} == {BF16}
    assert_near(output, ours(input, ours(input)[1])[0])
    assert torch.autograd.grad(output.sum(), ours.weight_hh_l0)[0].dtype == F32


@pytest.mark.parametrize(
    "change",
    [
        partial(prune.l1_unstructured, amount=0.5),
        parametrizations.weight_norm,
        parametrizations.orthogonal,
    ],
    ids=["pruning", "weight_norm", "orthogonal"],
)
def test_replaced_parameters_are_read_on_every_call(change):
    ours, theirs = twins(3, 5, bidirectional=True)
    change(ours, "weight_hh_l0")
    optimizer, input = torch.optim.SGD(ours.parameters(), 0.1), normal(4, 2, 3)
    for _ in range(2):
        output = ours(input)[0]
        theirs.load_state_dict({name: getattr(ours, name) for name in theirs.state_dict()})
        assert_near(output, theirs(input)[0])
        output.sum().backward()
        assert all(parameter.grad is not None for parameter in ours.parameters())
        optimizer.step()


def test_copies_have_the_same_settings_and_their_own_parameters():
    ours, input = torchops.LSTM(3, 5, **DEEP, **ADDITIONS).eval(), torch.randn(4, 2, 3)
    copies, expected = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))], ours(input)
    ours.reset_parameters()
    for twin in copies:
        assert repr(twin).endswith("layer_norm=True, recurrent_dropout=0.25, zoneout=0.25)")
        assert_identical(twin(input), expected)


def test_gradients_for_each_sample_with_its_own_length():
    ours, theirs = twins(3, 5, **DEEP)
    inputs, lengths = normal(3, 4, 3), torch.tensor([4, 1, 3])

    def loss(parameters, input, length):
        return functional_call(ours, parameters, input, {"lengths": length})[0].sum()

    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(
        ours.state_dict(), inputs, lengths
    )
    for row, length in enumerate(lengths):
        (expected,) = torch.autograd.grad(
            theirs(inputs[row, :length])[0].sum(), theirs.weight_hh_l0
        )
        assert_near(gradients["weight_hh_l0"][row], expected)


def padded_batch(steps, batch, device="cpu"):
    """Arguments for a batch-first LSTM(3, 5, 2), and its options."""
    state = tuple(torch.randn(2, batch, 5, device=device) for _ in range(2))
    options = {
        "lengths": torch.randint(steps + 1, (batch,), device=device),
        "resets": torch.rand(batch, steps, device=device) < 0.2,
    }
    return (torch.randn(batch, steps, 3, device=device), state), options


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_compiles_once_to_a_single_node(device, training):
    ours = torchops.LSTM(3, 5, 2, batch_first=True, dropout=0.5, **ADDITIONS, device=device)
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(ours.train(training), backend=backend, fullgraph=True, dynamic=True)
    for stance, steps, batch in ("default", 7, 4), ("fail_on_recompile", 30, 9):
        arguments, options = padded_batch(steps, batch, device)
        results = []
        for module in compiled, ours:
            torch.manual_seed(1)
            with torch.compiler.set_stance(stance):
                outputs = flat(module(*arguments, **options))
            gradients = torch.autograd.grad(sum(map(torch.sum, outputs)), list(ours.parameters()))
            results.append(named_outputs(outputs + gradients))
        assert_all_near(*results)
    assert graphs[-1].count("torch.ops.torchops.") == 1


def test_exports_with_any_length_and_batch():
    ours = torchops.LSTM(3, 5, 2, batch_first=True, **ADDITIONS).eval()
    steps, batch = torch.export.Dim("steps", min=2), torch.export.Dim("batch", min=2)
    shapes = {"input": {0: batch, 1: steps}, "hx": ({1: batch}, {1: batch})}
    shapes |= {"lengths": (batch,), "resets": (batch, steps)}
    exported = torch.export.export(ours, *padded_batch(7, 4), dynamic_shapes=shapes).module()
    arguments, options = padded_batch(11, 6)
    assert_identical(exported(*arguments, **options), ours(*arguments, **options))


def test_packed_input_in_a_compiled_model_is_not_compiled_for_each_batch():
    ours = torchops.LSTM(3, 5, **DEEP)
    compiled = torch.compile(lambda packed: ours(packed)[1][0].sin(), backend="eager", dynamic=True)
    for stance, lengths in ("default", [4, 2]), ("fail_on_recompile", [7, 9, 1, 2, 3, 3]):
        packed = pack_sequence([torch.randn(n, 3) for n in lengths], enforce_sorted=False)
        with torch.compiler.set_stance(stance):
            assert_identical(compiled(packed), ours(packed)[1][0].sin())


def assert_refused_like_nn_lstm(attempt, message):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        attempt(nn.LSTM)
    with pytest.raises(theirs.type, match=f"^LSTM: .*{message}"):
        attempt(torchops.LSTM)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_size", 0),
        ("input_size", 3.0),
        ("hidden_size", -1),
        ("hidden_size", "5"),
        ("num_layers", 0),
        ("bias", 1),
        ("batch_first", None),
        ("dropout", 1.5),
        ("dropout", True),
        ("dropout", "0.5"),
        ("proj_size", -1),
        ("proj_size", 5),
    ],
)
def test_wrong_settings_raise_what_nn_lstm_raises(name, value):
    settings = {"input_size": 3, "hidden_size": 5, name: value}
    assert_refused_like_nn_lstm(lambda kind: kind(**settings), f"{name}.*{value}")


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="num_layers=1"):
        torchops.LSTM(3, 5, dropout=0.5)


ones = torch.ones


@pytest.mark.parametrize(
    ("input", "state", "message"),
    [
        (ones(4, 2, 7), None, "input_size = 3 .* got 7"),
        (ones(3), None, r"input of 3 dimensions.*\[3\]"),
        (ones(1, 4, 2, 3), None, "input of 3 dimensions"),
        (ones(0, 2, 3), None, "at least one step"),
        (ones(4, 2, 3).double(), None, "float32, but got torch.float64"),
        (ones(4, 2, 3), (ones(2, 3, 5), ones(2, 2, 5)), r"hidden.*\[2, 2, 5\].*\[2, 3, 5\]"),
        (ones(4, 2, 3), (ones(2, 2, 5), ones(1, 2, 5)), r"cell.*\[2, 2, 5\].*\[1, 2, 5\]"),
        (ones(4, 2, 3), (ones(2, 5), ones(2, 5)), r"hidden.*\[2, 2, 5\]"),
        (ones(4, 3), (ones(2, 1, 5), ones(2, 1, 5)), r"hidden.*\[2, 5\]"),
        (ones(4, 2, 3), ones(2, 2, 5), "hx to be a pair"),
    ],
)
def test_wrong_inputs_raise_what_nn_lstm_raises(input, state, message):
    assert_refused_like_nn_lstm(lambda kind: kind(3, 5, 2)(input, state), message)


@pytest.mark.parametrize(
    ("input", "state", "message"),
    [
        ([ones(2, 3)], None, "a tensor or a PackedSequence, but got list"),
        (ones(4, 2, 3), (None, None), "hidden state in hx to be a tensor, but got NoneType"),
    ],
)
def test_what_is_no_tensor_is_named(input, state, message):
    with pytest.raises(TypeError, match=message):
        torchops.LSTM(3, 5)(input, state)


PACKED = pack_sequence([ones(4, 3), ones(2, 3)])

FLAGS = torch.zeros(4, 2, dtype=torch.bool)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"zoneout": 1.5}, {}, "zoneout.*1.5"),
        ({"recurrent_dropout": -0.1}, {}, "recurrent_dropout.*-0.1"),
        ({"layer_norm": "yes"}, {}, "layer_norm.*yes"),
        ({}, {"lengths": [4, 5]}, "lengths.*5"),
        ({}, {"lengths": [4, -1]}, "lengths.*-1"),
        ({}, {"lengths": [4]}, "lengths"),
        ({}, {"lengths": [4.0, 1.5]}, "lengths"),
        ({}, {"resets": FLAGS.T}, r"resets.*\[4, 2\].*\[2, 4\]"),
        ({}, {"resets": FLAGS.float()}, "resets"),
        ({}, {"resets": FLAGS.tolist()}, "resets.*Tensor"),
        ({"bidirectional": True}, {"resets": FLAGS}, "resets.*bidirectional"),
        ({}, {"input": PACKED, "lengths": [4, 2]}, "lengths.*PackedSequence"),
        ({}, {"input": PACKED, "hx": (ones(1, 3, 5),) * 2}, r"hidden.*\[1, 2, 5\]"),
        ({}, {"input": pack_sequence([ones(4, 7)])}, "input_size = 3 .* got 7"),
        ({}, {"input": pack_sequence([ones(4, 2, 3)])}, "packed input of 2 dimensions"),
    ],
)
def test_other_mistakes_are_named(settings, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        torchops.LSTM(3, 5, **settings)(**{"input": ones(4, 2, 3)} | options)
