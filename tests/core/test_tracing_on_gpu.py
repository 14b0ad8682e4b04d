"""Inductor's GPU code and CUDA graphs round the real kernels. The other tracing tests run on the CPU."""

import pytest
import torch
from small_calls import OPS, bits, normal, on_gpu, specified, tensors
from test_inductor_views import IN_PLACE, VIEWS

import dispatch
from dispatch.bench import INTERFACES
from dispatch.bench._memory import extra_bytes

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error::dispatch.DispatchWarning"),
    pytest.mark.usefixtures("fresh_compiler"),
]


def outcome(op, function, named):
    return bits(specified(op, function(**named), named))


def eager(op, *sizes):
    return outcome(op, INTERFACES["dispatch.op"](op), on_gpu(op, *sizes))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("interface", ["dispatch.ops", "static", "dynamic", "exported"])
def test_each_interface_gives_the_bits_of_an_eager_call(op, interface):
    function = INTERFACES[interface](op, (), on_gpu(op))
    assert outcome(op, function, on_gpu(op)) == eager(op)
    if interface == "dynamic":
        assert outcome(op, function, on_gpu(op, 17, 4100)) == eager(op, 17, 4100)


@pytest.mark.parametrize("op", OPS)
def test_a_graph_captured_on_zeros_replays_with_new_values_lengths_and_tables(op):
    named, graph = on_gpu(op), torch.cuda.CUDAGraph()
    for tensor in tensors(named).values():
        tensor.zero_()
    dispatch.warmup(op, **named)
    with torch.cuda.graph(graph):
        result = dispatch.op(op, **named)
    for name, tensor in tensors(on_gpu(op)).items():
        named[name].copy_(tensor)
    graph.replay()
    assert bits(specified(op, result, named)) == eager(op)


@pytest.mark.parametrize("step", IN_PLACE, ids=lambda step: step.__name__)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_view_is_written_where_it_lies_and_not_copied(step, dynamic):
    def pool_and_memory_after(step_function):
        given, pool = on_gpu("ple_conv"), normal(4, 5, 7, 20).cuda()
        del given["conv_state"]
        step_function(VIEWS[step](pool), given)
        return bits(pool), extra_bytes(lambda: step_function(VIEWS[step](pool), given), pool.device)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    assert pool_and_memory_after(compiled) == pool_and_memory_after(step)
