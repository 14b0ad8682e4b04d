"""The MiniMax-M3 ops as plain loops."""

import itertools
import math
import struct

import numpy as np
import torch

from tests.kit.loops import E4M3, FP8, Loops, decode, encode, f32, numbers, ragged_rows, store_fp8

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def decode_rows(rows, seq_lens, query_len):
    return ragged_rows(torch.arange(0, rows + 1, query_len), seq_lens)


def blocks_of(tokens):
    return math.ceil(max(tokens, 0) / 128)


class MinimaxM3(Loops):
    def index_cache_insert(self, index_k, index_cache, slot_mapping):
        for key, slot in zip(index_k, slot_mapping.tolist(), strict=False):
            if slot >= 0:
                self.store_key(index_cache[slot // 128], slot % 128, key)

    def index_score_decode(self, q_idx, cache, score, table, seq_lens, init, local, query_len, _):
        self.score(
            decode_rows(len(q_idx), seq_lens, query_len), q_idx, cache, score, table, seq_lens, init, local
        )

    def index_score_prefill(self, q_idx, cache, score, table, starts, seq_lens, init, local, *_):
        self.score(ragged_rows(starts, seq_lens), q_idx, cache, score, table, seq_lens, init, local)

    def index_topk_decode(self, score, topk_idx, seq_lens, *, max_seq_len, query_len):
        self.choose(decode_rows(score.shape[1], seq_lens, query_len), score, topk_idx, max_seq_len)

    def index_topk_prefill(self, score, topk_idx, *, max_seq_len, num_valid_pages):
        rows = [(row, None, int(num_valid_pages[row]) * 128 - 1) for row in range(score.shape[1])]
        self.choose(rows, score, topk_idx, max_seq_len)

    def index_select_decode(self, q_idx, cache, topk_idx, table, seq_lens, init, local, query_len, longest):
        score = torch.empty(*topk_idx.shape[:2], blocks_of(longest), dtype=torch.float32)
        self.index_score_decode(q_idx, cache, score, table, seq_lens, init, local, query_len, longest)
        self.choose(decode_rows(len(q_idx), seq_lens, query_len), score, topk_idx, longest)

    def index_select_prefill(self, q_idx, cache, topk_idx, table, starts, seq_lens, init, local, _, longest):
        score = torch.empty(*topk_idx.shape[:2], blocks_of(longest), dtype=torch.float32)
        self.index_score_prefill(q_idx, cache, score, table, starts, seq_lens, init, local)
        self.choose(ragged_rows(starts, seq_lens), score, topk_idx, longest)

    def store_key(self, page, token, key):
        if page.dtype == torch.bfloat16:
            page[token] = key
        elif page.dtype == FP8:
            store_fp8(page[token], numbers(key))
        else:
            page = page.view(-1).numpy()
            for group, values in enumerate(numbers(key).reshape(8, 16)):
                byte = page[8192 + 8 * token + group] = encode(np.abs(values).max() * f32(1 / 6), E4M3)
                scale = f32(decode(byte, E4M3))
                codes = encode(values * (f32(1) / scale if scale else f32(0)), E2M1)
                page[64 * token + 8 * group :][:8] = codes[0::2] + 16 * codes[1::2]

    def keys(self, cache, page):
        if cache.dtype != torch.uint8:
            return numbers(cache[page])
        codes, scales = np.split(cache[page].view(-1).numpy(), [8192])
        values = decode(np.stack([codes % 16, codes // 16], -1), E2M1).reshape(-1, 16)
        return self.round_keys(values * decode(scales, E4M3)[:, None]).reshape(128, 128)

    def round_keys(self, products):
        return decode(encode(products, E4M3), E4M3)

    def visible_keys(self, position, length):
        return position + 1

    def score(self, rows, q_idx, cache, score, table, seq_lens, init_blocks, local_blocks):
        pages = {}
        for row, request, position in rows:
            length, seen = int(seq_lens[request]), blocks_of(position + 1)
            for block, page in enumerate(table[request, : blocks_of(length)].tolist()):
                if block >= seen:
                    score[:, row, block] = -math.inf
                elif block >= seen - local_blocks:
                    score[:, row, block] = 1e29
                elif block < init_blocks:
                    score[:, row, block] = 1e30
                else:
                    if page not in pages:
                        pages[page] = self.keys(cache, page).astype(float)
                    keys = pages[page][: self.visible_keys(position, length) - 128 * block]
                    score[:, row, block] = torch.from_numpy((keys @ numbers(q_idx[row]).T).max(0))

    def rank(self, score, block):
        (bits,) = struct.unpack("i", struct.pack("f", -math.inf if math.isnan(score) else score))
        return bits if bits >= 0 else bits ^ 0x7FFFFFFF, block

    def choose(self, rows, score, topk_idx, max_seq_len):
        topk_idx.fill_(-1)
        for (row, _, position), head in itertools.product(rows, range(len(score))):
            scores = score[head, row, : blocks_of(min(position + 1, max_seq_len))].tolist()
            order = sorted(
                range(len(scores)), key=lambda block: self.rank(scores[block], block), reverse=True
            )
            for place, block in enumerate(order[: topk_idx.shape[2]]):
                topk_idx[head, row, place] = block
