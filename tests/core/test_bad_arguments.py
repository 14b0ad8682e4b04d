"""A bad call raises a `ValueError` that names the op and the argument, before anything is written."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_calls import OPS, arguments, bits, outcome

import dispatch
from dispatch._registry import find_op

every_op = pytest.mark.parametrize("op", OPS)
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float8_e4m3fn),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64),
)


def restrided(tensor, steps):
    """The same values, with each axis `steps[axis]` times as far apart. A step of 0 repeats an entry."""
    room = tensor.new_zeros([size * max(step, 1) for size, step in zip(tensor.shape, steps, strict=True)])
    strides = [stride * step for stride, step in zip(room.stride(), steps, strict=True)]
    source = tensor[tuple(slice(None if step else 1) for step in steps)]
    room.as_strided(source.shape, strides).copy_(source)
    return room.as_strided(tensor.shape, strides)


def resized(tensor, axis, size):
    if not tensor.shape[axis]:
        return tensor
    picks = torch.arange(size) % tensor.shape[axis]
    return tensor[(slice(None),) * axis + (picks,)]


def certainly_wrong(parameter, value):
    """Values that no op takes for this parameter."""
    if not parameter.optional:
        yield None
    if not torch.is_tensor(value):
        yield from (torch.tensor(1), "two", [1], math.nan)
        yield from {int: [1.5, True, 2**64, -(2**64)], float: [-1e-6], bool: [2], str: [1]}[parameter.type]
        return
    yield from (3, np.zeros(value.shape), value.to("meta"))
    yield from (torch.zeros(value.shape, dtype=dtype) for dtype in (torch.float64, torch.float8_e4m3fnuz))
    if parameter.layout.shape != "...":
        yield from (value[None], value[0])
    if not parameter.layout.any_strides:
        yield restrided(value, [1] * (value.ndim - 1) + [2])
    if parameter.written:
        yield restrided(value, [0] + [1] * (value.ndim - 1))
    if value.is_floating_point():
        yield value.clone().requires_grad_()


def refusal(op, named):
    """The error's text, or None if the call ran. It is the same from every entry point and backend."""
    before = bits(named)
    try:
        dispatch.explain(op, **named)
    except ValueError as error:
        message = str(error)
    else:
        dispatch.op(op, **named)
        return None
    assert message.startswith(f"{op}: ")
    for backend in dispatch.backends():
        with dispatch.use(backend.name), pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
            getattr(dispatch.ops, op)(**named)
    assert bits(named) == before
    return message


@every_op
def test_each_argument_is_checked(op):
    good = arguments(op)
    for parameter in find_op(op).parameters:
        for value in certainly_wrong(parameter, good[parameter.name]) if parameter.name in good else ():
            message = refusal(op, good | {parameter.name: value})
            assert message and parameter.name in message, (parameter.name, value, message)


def changes_of(value):
    if not torch.is_tensor(value):
        return st.sampled_from([None, -1, 0, 1, 2, 3, 7, 129, 4096, 0.5, "decode", "prefill"])
    axes = st.integers(0, value.ndim - 1)
    return st.one_of(
        st.none(),
        st.sampled_from(DTYPES).map(lambda dtype: value.float().to(dtype)),
        st.builds(lambda axis, size: resized(value, axis, size), axes, st.integers(0, 9)),
        st.builds(lambda axis, by: resized(value, axis, value.shape[axis] + by), axes, st.integers(-1, 1)),
        st.tuples(*[st.integers(0, 2)] * value.ndim).map(lambda steps: restrided(value, steps)),
        st.builds(lambda first, second: value.transpose(first, second), axes, axes),
    )


@every_op
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_disturbed_call_is_refused_cleanly_or_runs(op, data):
    named = arguments(op)
    for name in data.draw(st.lists(st.sampled_from(sorted(named)), min_size=1, max_size=2, unique=True)):
        named[name] = data.draw(changes_of(named[name]), label=name)
    message = refusal(op, named)
    assert message is None or any(parameter.name in message for parameter in find_op(op).parameters)


@pytest.mark.parametrize(
    ("op", "name", "change", "message"),
    [
        ("ple_gate", "value", torch.Tensor.half, "has dtype torch.float16, but must have torch.bfloat16"),
        ("ple_gate", "hidden", lambda x: x[:5], "has shape [5, 20], but must have [6, 20]"),
        ("index_score_decode", "seq_lens", lambda x: x[:2], "has shape [2], but must have [at least 3]"),
        ("index_score_decode", "query_len", lambda _: 4, "is 4, but must divide the 6 query rows"),
        ("ple_conv", "conv_state", lambda x: x[..., :6], "has a window of 6, but this call needs at least 7"),
        ("ple_conv", "num_accepted_tokens", lambda _: None, "is None, but mode 'spec' needs it"),
        ("topk_regions", "topk", lambda _: 1025, "is 1025, but must be from 1 to 1024"),
    ],
)
def test_the_error_says_what_came_and_what_is_needed(op, name, change, message):
    named = arguments(op)
    assert refusal(op, named | {name: change(named[name])}) == f"{op}: {name} {message}"


def as_users_have_it(parameter, value):
    if isinstance(value, int) and not isinstance(value, bool):
        return np.int64(value)
    if not torch.is_tensor(value) or parameter.written:
        return value
    if value.dtype in (torch.int32, torch.int64):
        other = torch.int32 if value.dtype == torch.int64 else torch.int64
        return restrided(value.to(other), [3] * value.ndim)
    return torch.nn.Parameter(value) if value.is_floating_point() else value


@every_op
def test_what_users_ordinarily_pass_just_works(op):
    def after(convert):
        named, parameters = arguments(op), {parameter.name: parameter for parameter in find_op(op).parameters}
        with torch.no_grad():
            result = dispatch.op(op, **{name: convert(parameters[name], named[name]) for name in named})
        return bits([result[0] if op == "summary_scores_decode" else result, named])

    assert after(as_users_have_it) == after(lambda _, value: value)


@every_op
def test_an_empty_batch_changes_nothing(op):
    named = arguments(op, requests=0)
    before = bits(named)
    dispatch.op(op, **named)
    assert bits(named) == before


@every_op
def test_positional_and_named_arguments_mean_the_same(op):
    def by_position(**named):
        call = find_op(op).signature.bind(**named)
        return dispatch.op(op, *call.args, **call.kwargs)

    assert outcome(by_position, arguments(op)) == outcome(getattr(dispatch.ops, op), arguments(op))
