"""Ops under `torch.compile` and `torch.export` give the bits of an eager call."""

from functools import partial

import pytest
import torch
from fresh_python import python
from small_calls import FP8, OPS, arguments, bits, normal, outcome, tensors

import dispatch

every_op = pytest.mark.parametrize("op", OPS)
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def caller(op):
    return lambda **named: dispatch.op(op, **named)


class Layer(torch.nn.Module):
    def __init__(self, op, scalars):
        super().__init__()
        self.op, self.scalars = op, scalars

    def forward(self, named):
        return dispatch.op(self.op, **named, **self.scalars)


@every_op
def test_inductor_compiles_one_graph(op):
    compiled = torch.compile(caller(op), fullgraph=True, dynamic=False)
    assert outcome(compiled, arguments(op)) == outcome(caller(op), arguments(op))


@every_op
def test_new_lengths_and_batches_do_not_recompile(op):
    compiled = torch.compile(caller(op), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # Sizes may be equal by chance.
        compiled(**arguments(op))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in (5, 700), (16, 4100):
            assert outcome(compiled, arguments(op, *sizes)) == outcome(caller(op), arguments(op, *sizes))


def test_inductor_compiles_an_op_without_its_optional_state():
    given = {name: value for name, value in arguments("indexer_norm_rope").items() if "decode" not in name}
    call = dispatch.ops.indexer_norm_rope
    assert outcome(torch.compile(call, fullgraph=True), given) == outcome(call, given)


@every_op
@pytest.mark.parametrize("strict", [False, True])
def test_export(op, strict):
    given = arguments(op)
    layer = Layer(op, {name: value for name, value in given.items() if name not in tensors(given)})
    program = torch.export.export(layer, (tensors(given),), strict=strict)
    assert f"dispatch.{op}" in str(program.graph)
    want = outcome(layer, {"named": tensors(arguments(op))})
    for form in program, program.run_decompositions():
        named = tensors(arguments(op))
        assert bits([form.module()(named), named]) == want


@every_op
def test_opcheck(op):
    given = {"mode_name" if name == "mode" else name: value for name, value in arguments(op).items()}
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema check compares tensors with operators that FP8 lacks.
    if op != "indexer_norm_rope" and all(tensor.dtype != FP8 for tensor in tensors(given).values()):
        checks.append("test_schema")
    results = torch.library.opcheck(getattr(torch.ops.dispatch, op).default, (), given, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@every_op
def test_schema_names_every_argument_that_changes(op):
    given = arguments(op)
    before = {name: bits(tensor) for name, tensor in tensors(given).items()}
    dispatch.op(op, **given)
    changed = {name for name in before if bits(given[name]) != before[name]}
    schema = getattr(torch.ops.dispatch, op).default._schema
    assert changed == {argument.name for argument in schema.arguments if argument.is_write} & set(given)


def test_eager_calls_do_not_enter_torch_library():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dispatch.op("ple_gate", **arguments("ple_gate"))
    assert {event.name.partition("::")[0] for event in profile.events()} & {"aten", "dispatch"} == {"aten"}


def test_results_that_are_arguments_stay_those_arguments():
    given = arguments("summary_scores_decode")
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    _, metadata = compiled(caller("summary_scores_decode"))(**given)
    assert isinstance(metadata, dispatch.ops.DecodeMetadata)
    assert metadata.block_table is given["block_table"] and metadata.schedule is None
    output = normal(6, 20)
    assert compiled(caller("ple_gate_conv"))(**arguments("ple_gate_conv"), output=output) is output


def test_use_applies_when_compiled_code_runs():
    compiled = torch.compile(dispatch.ops.ple_gate, backend="aot_eager", fullgraph=True)
    calls = []
    with dispatch.registered(dispatch.Backend("spy", -1, {"ple_gate": lambda *_, out: calls.append(out)})):
        compiled(**arguments("ple_gate"))
        assert not calls
        with dispatch.use("spy"), torch.compiler.set_stance("fail_on_recompile"):
            compiled(**arguments("ple_gate"))
    assert len(calls) == 1


def test_compiled_calls_are_checked():
    given = arguments("index_score_decode") | {"max_seq_len": 9000}
    compiled = torch.compile(caller("index_score_decode"), backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="index_score_decode: score has shape"):
        compiled(**given)


@pytest.mark.parametrize("op", ["ple_gate", "ple_gate_conv"])
def test_gradients_are_refused_and_parameters_work_without_them(op):
    def given():
        return arguments(op) | {"norm_key_w": torch.nn.Parameter(arguments(op)["norm_key_w"])}

    compiled = torch.compile(caller(op), backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="norm_key_w requires grad"):
        compiled(**given())
    with torch.no_grad():
        assert outcome(compiled, given()) == outcome(caller(op), given())


def test_the_first_call_ever_is_compiled():
    script = """
import torch, dispatch
from small_calls import arguments, outcome
call = lambda **named: dispatch.op("ple_gate_conv", **named)
first = outcome(torch.compile(call, backend="aot_eager", fullgraph=True), arguments("ple_gate_conv"))
print(first == outcome(call, arguments("ple_gate_conv")))
"""
    assert python("-c", script).stdout.strip() == "True"
