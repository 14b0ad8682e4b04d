"""Serve MiniMax-M3's indexer from a paged key cache, and compare its blocks with those of `transformers`.

pip install transformers
python examples/minimax_indexer.py
"""

import torch
from torch import Tensor
from transformers import MiniMaxM3VLTextConfig
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import (
    MiniMaxM3VLIndexer,
    MiniMaxM3VLRotaryEmbedding,
    apply_rotary_pos_emb,
)

import dispatch

BLOCK = 128
"""Tokens in a block, which is also a page of the cache."""


class ServedIndexer:
    """The indexer's weights and one request's pages, which may lie anywhere in the cache."""

    def __init__(self, indexer: MiniMaxM3VLIndexer, pages: Tensor) -> None:
        self.indexer, self.pages, self.length = indexer, pages, 0
        self.rotary = MiniMaxM3VLRotaryEmbedding(indexer.config).to(pages.device)
        self.cache = indexer.k_proj.weight.new_empty(len(pages), BLOCK, indexer.head_dim)

    def append(self, hidden: Tensor) -> Tensor:
        """Cache the keys of the request's next tokens, and return their queries."""
        indexer, tokens = self.indexer, len(hidden)
        positions = torch.arange(self.length, self.length + tokens, device=hidden.device)
        queries = indexer.q_norm(indexer.q_proj(hidden).view(tokens, -1, indexer.head_dim))
        keys = indexer.k_norm(indexer.k_proj(hidden).view(tokens, 1, indexer.head_dim))
        cos, sin = self.rotary(hidden, positions[None])
        queries, keys = apply_rotary_pos_emb(queries, keys, cos[0], sin[0])

        slots = self.pages[positions // BLOCK] * BLOCK + positions % BLOCK
        dispatch.ops.index_cache_insert(keys[:, 0], self.cache, slots)
        self.length += tokens
        return queries

    def step(self, hidden: Tensor) -> Tensor:
        """The blocks that each head of each new token attends to: `[heads, tokens, k]`, best first."""
        indexer, tokens = self.indexer, len(hidden)
        queries = self.append(hidden)
        blocks = self.pages.new_empty((indexer.num_heads, tokens, indexer.topk_blocks), dtype=torch.int32)
        request = {
            "block_table": self.pages[None],
            "seq_lens": self.pages.new_tensor([self.length]),
            "init_blocks": 0,
            "local_blocks": indexer.local_blocks,
            "max_seq_len": self.length,
        }
        if tokens == 1:
            dispatch.ops.index_select_decode(queries, self.cache, blocks, query_len=1, **request)
        else:
            starts = self.pages.new_tensor([0, tokens])
            dispatch.ops.index_select_prefill(
                queries, self.cache, blocks, cu_seqlens_q=starts, max_query_len=tokens, **request
            )
        return blocks


def tiny_indexer() -> MiniMaxM3VLIndexer:
    indexer = MiniMaxM3VLIndexer(MiniMaxM3VLTextConfig(hidden_size=64, index_n_heads=2), layer_idx=0)
    for weight in indexer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return indexer.bfloat16()


@torch.no_grad()
def compare(device: torch.device) -> tuple[Tensor, Tensor]:
    """Our sorted blocks and those of `transformers`, for a prompt's last chunk and then decode steps.

    Every block is chosen up to 16 blocks of 128 tokens, so the comparison starts well past that.
    """
    torch.manual_seed(0)
    indexer = tiny_indexer().to(device)
    cached, steps = 2650, [164, 1, 1, 1]  # Both the chunk and the decode steps cross into a new block.
    length = cached + sum(steps)
    hidden = torch.randn(length, indexer.config.hidden_size, device=device).bfloat16()

    served = ServedIndexer(indexer, pages=torch.randperm(-(-length // BLOCK), device=device))
    served.append(hidden[:cached])
    ours = torch.cat([served.step(rows) for rows in hidden[cached:].split(steps)], dim=1)

    # In place of a mask, `transformers` takes the running count of tokens that are not padding.
    counts = torch.arange(length + 1, device=device)[None]
    theirs, _ = indexer(hidden[None], served.rotary(hidden, counts[:, :-1]), counts)
    return ours.long().sort().values, theirs[0, :, cached:].long().sort().values


if __name__ == "__main__":
    ours, theirs = compare(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    same = (ours == theirs).all(-1)
    print(f"{int(same.sum())} of {same.numel()} sets of blocks are the same as in transformers")
