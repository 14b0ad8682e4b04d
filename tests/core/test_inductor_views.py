"""Under Inductor, a written view of a pool lands in the right place, and is not copied."""

from contextlib import nullcontext

import pytest
import torch
from small_calls import arguments, bits, normal

import dispatch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def conv_on(state, given):
    dispatch.ops.ple_conv(**{**given, "conv_state": state})


def layer_of_an_input(pool, given):
    conv_on(pool[1].transpose(1, 2), given)


def transposed_offset_input(layer, given):
    conv_on(layer.transpose(1, 2), given)


def layer_of_a_new_pool(pool, given):
    pool = pool.clone()
    conv_on(pool[1].transpose(1, 2), given)
    return pool


def two_layers_in_turn(pool, given):
    for layer in 2, 1:
        conv_on(pool[layer].transpose(1, 2), given)


def two_outputs_in_one_buffer(pool, given):
    rows = pool[1].flatten(0, 1)
    named = {**given, "conv_state": pool[2].transpose(1, 2), "residual": rows[8:14]}
    dispatch.ops.ple_conv(**named)


def layer_then_dtype(pool, given):
    conv_on(pool[1].view(torch.bfloat16).transpose(1, 2), given)


def dtype_then_layer(pool, given):
    conv_on(pool.view(torch.bfloat16)[1].transpose(1, 2), given)


def dtypes_of_two_layers_in_turn(pool, given):
    two_layers_in_turn(pool.view(torch.bfloat16), given)
    layer_then_dtype(pool, given)


def detached_layer(pool, given):
    conv_on(pool[1].detach().transpose(1, 2), given)


def dtype_of_a_pool_that_is_not_kept(pool, given):
    layers = (pool ^ 1).view(torch.bfloat16)
    two_layers_in_turn(layers, given)
    return layers


def dtype_of_a_new_pool(pool, given):
    pool = pool.clone()
    layer_then_dtype(pool, given)
    return pool


def dtype_of_a_computed_pool(pool, given):
    pool = pool ^ 1
    layer_then_dtype(pool, given)
    return pool


def detached_layer_of_a_computed_pool(pool, given):
    pool = -pool
    conv_on(pool[1].detach().transpose(1, 2), given)
    return pool


def copy_of_an_offset_input(layer, given):
    return layer_of_a_new_pool(layer, given)


def offset_input_whose_old_value_is_kept(layer, given):
    old = layer.clone()
    transposed_offset_input(layer, given)
    return old + layer


def offset_pool_whose_old_layer_is_kept(pool, given):
    old = pool[1].clone()
    layer_of_an_input(pool, given)
    return old + pool[1]


def rows_cloned_from_a_slice(pool, given):
    residual = pool.flatten(0, 2)[8:14].clone()
    conv_on(pool[2].transpose(1, 2), {**given, "residual": residual})
    return residual


def buffer_filled_from_a_slice(pool, given):
    given["residual"].copy_(pool.flatten(0, 2)[8:14])
    conv_on(pool[2].transpose(1, 2), given)


VIEWS = {
    rows_cloned_from_a_slice: lambda pool: pool,
    buffer_filled_from_a_slice: lambda pool: pool,
    dtype_of_a_computed_pool: lambda pool: pool.view(torch.uint8),
    detached_layer_of_a_computed_pool: lambda pool: pool,
    copy_of_an_offset_input: lambda pool: pool[1:],
    offset_input_whose_old_value_is_kept: lambda pool: pool[1],
    offset_pool_whose_old_layer_is_kept: lambda pool: pool[1:],
    layer_of_an_input: lambda pool: pool,
    transposed_offset_input: lambda pool: pool[1],
    layer_of_a_new_pool: lambda pool: pool,
    two_layers_in_turn: lambda pool: pool[1:],
    two_outputs_in_one_buffer: lambda pool: pool,
    layer_then_dtype: lambda pool: pool.view(torch.uint8),
    dtype_then_layer: lambda pool: pool.view(torch.uint8)[1:],
    dtypes_of_two_layers_in_turn: lambda pool: pool.view(torch.int32)[1:],
    detached_layer: lambda pool: pool[1:],
    dtype_of_a_pool_that_is_not_kept: lambda pool: pool.view(torch.uint8),
    dtype_of_a_new_pool: lambda pool: pool.view(torch.uint8),
}
IN_PLACE = [
    *(layer_of_an_input, transposed_offset_input, two_layers_in_turn),
    *(layer_then_dtype, dtype_then_layer, detached_layer, dtypes_of_two_layers_in_turn),
]
"""The steps that do not copy the pool themselves."""


@pytest.mark.parametrize("step", VIEWS, ids=lambda step: step.__name__)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode], ids=["default", "inference"])
def test_inductor_writes_a_view_where_it_lies(step, dynamic, context):
    def whole_pool_after(step_function):
        with context():
            given = arguments("ple_conv")
            del given["conv_state"]
            pool = normal(4, 5, 7, 20)
            return bits([step_function(VIEWS[step](pool), given), pool, given])

    assert whole_pool_after(torch.compile(step, fullgraph=True, dynamic=dynamic)) == whole_pool_after(step)


@pytest.mark.parametrize("step", IN_PLACE, ids=lambda step: step.__name__)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_inductor_hands_the_backend_the_pool_itself_and_no_copy(step, dynamic):
    given, pool, storages = arguments("ple_conv"), normal(4, 5, 7, 20), []
    del given["conv_state"]

    def spy(inputs, residual, conv_state, *_, **__):
        storages.append(conv_state.untyped_storage().data_ptr())

    with dispatch.registered(dispatch.Backend("spy", 1000, {"ple_conv": spy})):
        torch.compile(step, fullgraph=True, dynamic=dynamic)(VIEWS[step](pool), given)
    assert set(storages) == {pool.data_ptr()}
