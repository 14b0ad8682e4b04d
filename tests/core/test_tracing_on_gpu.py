"""Inductor's GPU code round the real kernels. test_tracing.py has the rest, on the CPU."""

import pytest
import torch
from small_calls import OPS, arguments, normal
from test_tracing import VIEWS, caller, layer_of_an_input, transposed_offset_input

from dispatch.testing._compare import judge
from dispatch.testing._trial import Trial

DEVICE = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("fresh_compiler"),
]


def on_gpu(op):
    return {
        name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in arguments(op).items()
    }


@pytest.mark.parametrize("op", OPS)
def test_a_compiled_call_agrees_with_the_reference(op):
    named, compiled = on_gpu(op), torch.compile(caller(op), fullgraph=True, dynamic=True)
    trial = Trial(op, (), named)
    expectations = trial.tolerance.expectations(trial.answer())
    assert judge(expectations, trial.run(lambda: compiled(**named))).mismatch is None


@pytest.mark.parametrize("step", [layer_of_an_input, transposed_offset_input], ids=lambda step: step.__name__)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_view_is_written_where_it_lies(step, dynamic):
    def pool_after(step_function):
        given, pool = on_gpu("ple_conv"), normal(4, 5, 7, 20).to(DEVICE)
        del given["conv_state"]
        step_function(VIEWS[step](pool), given)
        return pool

    assert torch.equal(pool_after(torch.compile(step, fullgraph=True, dynamic=dynamic)), pool_after(step))
