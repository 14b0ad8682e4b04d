"""One MiniMax-M3 indexer layer."""

from ..arguments import FP8, FP32, INT32, UINT8
from ..ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, NVFP4_TOKEN_BYTES, block_count
from ._engine import CHUNK_TOKENS, MAX_SEQ_LEN, Engine

HEADS = 4
TOP_BLOCKS = 16


def serve_minimax_m3(engine: Engine) -> None:
    """An engine would call either the scorer and top-k, or the fused select. This calls both."""
    call, pages = engine.call, engine.shuffled_pages(BLOCK_TOKENS)
    cache = engine.zeros(pages.table.numel(), BLOCK_TOKENS, NVFP4_TOKEN_BYTES, dtype=UINT8)
    call(
        "index_cache_insert",
        engine.normal(engine.prefix.tokens, KEY_WIDTH),
        cache,
        pages.slots(engine.prefix),
    )

    for step in engine.steps():
        call("index_cache_insert", engine.normal(step.tokens, KEY_WIDTH), cache, pages.slots(step))
        query = engine.normal(step.tokens, HEADS, KEY_WIDTH, dtype=FP8)
        score = engine.zeros(HEADS, step.tokens, block_count(MAX_SEQ_LEN), dtype=FP32)
        blocks = engine.zeros(HEADS, step.tokens, TOP_BLOCKS, dtype=INT32)
        batch = {
            "block_table": pages.table,
            "seq_lens": step.seq_lens,
            "init_blocks": 0,
            "local_blocks": 1,
            "max_seq_len": MAX_SEQ_LEN,
        }
        if step.phase == "prefill":
            batch |= {"cu_seqlens_q": step.starts, "max_query_len": CHUNK_TOKENS}
            seen = step.positions // BLOCK_TOKENS + 1
            call("index_score_prefill", query, cache, score, **batch)
            call("index_topk_prefill", score, blocks, max_seq_len=MAX_SEQ_LEN, num_valid_pages=seen)
            call("index_select_prefill", query, cache, blocks, **batch)
        else:
            call("index_score_decode", query, cache, score, **batch, query_len=1)
            call("index_topk_decode", score, blocks, step.seq_lens, max_seq_len=MAX_SEQ_LEN, query_len=1)
            call("index_select_decode", query, cache, blocks, **batch, query_len=1)
