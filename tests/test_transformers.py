"""The examples reproduce layers of Hugging Face `transformers`, which share no code with the reference."""

import pytest
import torch

import dispatch
from dispatch.testing.expectations import Rounded

pytest.importorskip("transformers")

from examples import minimax_indexer, ple_layer


@pytest.mark.parity_ops("ple_gate_conv")
def test_ple_layer(parity_target):
    with dispatch.use(parity_target.backend):
        ours, theirs = ple_layer.compare(parity_target.device)
    assert Rounded(want=theirs, dtype=theirs.dtype).judge("output", ours).mismatch is None


@pytest.mark.parity_ops("index_select_prefill")
def test_minimax_indexer(parity_target):
    with dispatch.use(parity_target.backend):
        ours, theirs = minimax_indexer.compare(parity_target.device)
    assert torch.equal(ours, theirs)
