"""A PLE result may take the place of an input, as engines do to save memory."""

import pytest
import torch

import dispatch
from dispatch.testing import make_case
from dispatch.testing.cases import ple_conv


def in_place_and_apart(target, written, source, **settings):
    layouts = {"conv_state": ple_conv.CHANNELS_LAST}
    case = make_case(target.op, "in-place", ple_conv.BUILDERS[target.op], layouts=layouts, **settings)
    results = []
    for choose in lambda tensor: tensor, torch.clone:
        call = case.arguments(target.device)[0]
        call[written] = choose(call[source])
        with dispatch.use(target.backend):
            dispatch.op(target.op, **call)
        results.append((call[written], call["conv_state"][1:]))
    return results


@pytest.mark.parity_ops("ple_conv")
@pytest.mark.parametrize("mode", ple_conv.COUNTS)
def test_conv_over_its_inputs(parity_target, mode):
    results = in_place_and_apart(parity_target, "residual", "inputs", mode=mode, extra=True)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parity_ops("ple_gate_conv")
@pytest.mark.parametrize(
    "settings",
    [{"mode": "decode", "counts": [1], "streams": 1, "width": 1024}, {"mode": "spec"}, {"mode": "prefill"}],
    ids=lambda settings: settings["mode"],
)
def test_gate_conv_over_hidden(parity_target, settings):
    torch.testing.assert_close(*in_place_and_apart(parity_target, "output", "hidden", **settings))
