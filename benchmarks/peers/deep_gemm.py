"""DeepGEMM's scorer, for heads of width 128."""

from functools import partial

from torch import Tensor
from vllm.third_party import deep_gemm

from dispatch.bench import Staged, Steps


@Staged
def paged_mqa_logits(
    q: Tensor, pages: Tensor, weights: Tensor, table: Tensor, lengths: Tensor, width: int, **_: object
) -> Steps:
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, pages.shape[1], deep_gemm.get_num_sms())
    arguments = (q, None), pages, weights, lengths, table, schedule, width
    return Steps(partial(deep_gemm.fp8_fp4_paged_mqa_logits, *arguments))
