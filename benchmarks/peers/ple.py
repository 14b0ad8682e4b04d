"""vLLM's PLE kernels. They have our signatures."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.models.qwen4_exp.common.ops import ple as vllm

from dispatch.bench import Staged, Steps

_GATE_ARGUMENTS = 7


@Staged
def ple_ngram_ids(*args: Any) -> Steps:
    return Steps(partial(vllm.ple_ngram_ids, *args))


@Staged
def ple_gate(*args: Any) -> Steps:
    return Steps(partial(vllm.ple_gate, *args))


@Staged
def ple_conv(*args: Any, **options: Any) -> Steps:
    return Steps(partial(vllm.ple_conv, *args, **options))


@Staged
def ple_gate_conv(*args: Any, output: None, normed_output: None, **options: Any) -> Steps:
    gate, state = args[:_GATE_ARGUMENTS], args[_GATE_ARGUMENTS:]

    def launch() -> tuple[Tensor, Tensor]:
        gated, normed = vllm.ple_gate(*gate)
        vllm.ple_conv(normed, gated, *state, outer_residual=gate[2], **options)
        return gated, normed

    return Steps(launch, lambda both: both[0])
