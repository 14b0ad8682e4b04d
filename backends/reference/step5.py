"""The Step5 indexer ops."""

import math

import torch
from torch import Tensor

from dispatch.arguments import FP8
from dispatch.formats import to_fp8
from dispatch.ops.step5 import CHANNELS, REGION_TOKENS, SCALE_BYTES, DecodeMetadata

from .indexing import arange, chunks, owners, put, ragged_requests, take
from .numerics import best_columns, dot, rounded, unit_rms

_LAST = REGION_TOKENS - 1
_REGION_ELEMENTS = REGION_TOKENS * 2 * CHANNELS


def indexer_norm_rope(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    k_bias: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    zero_centered: bool,
    native_rope: bool,
    *,
    num_groups: int,
    decode_cache: Tensor | None,
    decode_ring: Tensor,
    decode_z: Tensor,
    decode_slots: Tensor,
    decode_ring_base: Tensor,
    decode_ring_capacity: int,
    out: tuple[Tensor, Tensor, Tensor],
) -> None:
    q, k, w = out
    dtype, heads = query.dtype, weights.shape[1] // num_groups
    q.view(torch.uint8)[:, :, heads:] = 0
    w[:, :, heads:] = 0
    w[:, :, :heads] = weights.float().unflatten(1, (num_groups, heads)) * heads**-0.5
    for rows in chunks(len(query), query.shape[1]):
        cos_sin = take(cos_sin_cache, positions[rows]).float()[:, None]
        unit = unit_rms(query[rows].float().unflatten(1, (-1, CHANNELS)), eps)
        if zero_centered:
            normed = unit * (q_weight.float() + 1)
        else:
            normed = rounded(unit, q_weight.dtype) * q_weight.float()
        rotated = _rotate(rounded(normed, dtype), cos_sin, dtype, native_rope)
        q[rows, :, :heads] = to_fp8(rotated).unflatten(1, (num_groups, heads))
        keys = key[rows, None].float()
        normed = unit_rms(keys - keys.mean(-1, keepdim=True), eps) * k_weight.float() + k_bias.float()
        k[rows] = _rotate(rounded(normed, dtype), cos_sin, dtype, native_rope)
    if decode_cache is None:
        return
    for rows in chunks(len(decode_slots), _REGION_ELEMENTS):
        slots, bases, position = decode_slots[rows], decode_ring_base[rows], positions[rows].long()
        entries = torch.cat([k[rows, 0].float(), decode_z[rows].float()], 1)
        active, closes = (slots >= 0) & (bases >= 0), position % REGION_TOKENS == _LAST
        ring_rows = bases[:, None] + _region_ending_at(position) % decode_ring_capacity
        region = torch.cat([take(decode_ring, ring_rows[:, :_LAST]).float(), entries[:, None]], 1)
        _put_summaries(decode_cache, slots, region, active & closes)
        put(decode_ring, (ring_rows[:, _LAST],), entries, active & ~closes)


def summary_update(
    key: Tensor,
    z: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    ring_base: Tensor,
    mean: Tensor,
    ring: Tensor,
    capacity: int,
) -> None:
    tokens, requests = len(key), len(query_start_loc) - 1
    row, request = arange(tokens, key), owners(query_start_loc, tokens)
    start, remaining = take(query_start_loc, request), take(query_start_loc, request + 1) - row
    position = take(seq_lens, request) - remaining
    slots, bases = slots[:tokens], ring_base[:tokens]
    active = (request >= 0) & (request < requests) & (slots >= 0) & (bases >= 0)
    entries = torch.cat([key[:, 0].view(torch.int16), z[:, 0].view(torch.int16)], 1).view(key.dtype)

    closes = active & (position % REGION_TOKENS == _LAST)
    closing_first = closes.byte().argsort(descending=True, stable=True)
    for part in chunks(min(tokens, tokens // REGION_TOKENS + requests), _REGION_ELEMENTS):
        last = closing_first[part]
        members = _region_ending_at(last)
        earlier = take(ring, bases[last, None] + _region_ending_at(position[last]) % capacity)
        in_call = (members >= start[last, None])[..., None]
        region = torch.where(in_call, take(entries, members), earlier)
        _put_summaries(mean, slots[last], region.float(), closes[last])
    put(ring, (bases + position % capacity,), entries, active & (remaining <= capacity))


def summary_scores_decode(
    query: Tensor,
    weights: Tensor,
    mean: Tensor,
    block_table: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    capacity: int,
    *,
    num_sms: int | None,
    row_groups: int,
    query_len: int,
    out: tuple[Tensor, DecodeMetadata],
) -> None:
    scores, metadata = out
    token = arange(len(scores), query) // row_groups
    metadata.active.copy_(slots[token] >= 0)
    metadata.positions.copy_((seq_lens[token // query_len] + token % query_len - query_len) * metadata.active)
    metadata.current.copy_(metadata.positions // REGION_TOKENS)
    metadata.topk_lengths.copy_(metadata.current)
    metadata.lengths.copy_(metadata.current + 1)
    if requests := len(query) // query_len:
        batch = requests, query_len * row_groups
        _score_summaries(query, weights, mean, block_table[:requests], scores.unflatten(0, batch))


def paged_mqa_logits(
    q: Tensor,
    kv_fused: Tensor,
    weights: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    *,
    schedule_meta: object,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    requests, rows, heads, width = q.shape
    page_keys = kv_fused.shape[1]
    keys, scales = kv_fused.flatten(1).split([page_keys * width, page_keys * SCALE_BYTES], 1)
    keys, scales = keys.unflatten(1, (page_keys, -1)), scales.unflatten(1, (page_keys, -1))
    logits, lengths = out.unflatten(0, (requests, rows)), seq_lens[:requests].reshape(requests, -1, 1)
    listed = min(max_seq_len, block_tables.shape[1] * page_keys)
    logits[..., listed:] = -math.inf
    for columns in chunks(listed, requests * max(width, rows * heads)):
        column = arange(columns, q)
        place = block_tables[:requests, column // page_keys], column % page_keys
        sums = _weighted_relu(q, weights.unflatten(0, (requests, rows)), take(keys, *place))
        scale = take(scales, *place).flatten().view(torch.float32).view(requests, 1, -1)
        logits[..., columns] = torch.where(column < lengths, sums * scale, -math.inf)


def topk_regions(
    scores: Tensor, current: Tensor, topk: int, *, topk_lengths: Tensor | None, sort: bool, out: Tensor
) -> None:
    for rows in chunks(*scores.shape):
        # Adding 0 turns -0 into +0, so that they tie.
        chosen = best_columns(scores[rows] + 0.0, current[rows], out.shape[1] - 1, larger_first=False)
        out[rows, :-1] = chosen.sort().values
        out[rows, -1] = current[rows]


def summary_select_prefill(
    query: Tensor,
    weights: Tensor,
    mean: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    capacity: int,
    topk: int,
    *,
    out: Tensor,
) -> None:
    tokens, groups, heads, _ = query.shape
    out[:, :-1], out[:, -1] = -1, 0
    for request, owned, length in ragged_requests(query_start_loc, seq_lens, tokens):
        width = max(0, min(length // REGION_TOKENS, capacity))
        for piece in chunks(owned.stop - owned.start, groups * max(width, heads * CHANNELS)):
            rows = slice(owned.start + piece.start, owned.start + piece.stop)
            regions = out[rows.start * groups : rows.stop * groups]
            scores = weights.new_empty((1, len(regions), width))
            _score_summaries(query[rows], weights[rows], mean, block_table[request, None], scores)
            position = arange(len(regions), query) // groups + (length - owned.stop + rows.start)
            topk_regions(
                scores[0], position // REGION_TOKENS, topk, topk_lengths=None, sort=True, out=regions
            )


def _rotate(x: Tensor, cos_sin: Tensor, dtype: torch.dtype, native: bool) -> Tensor:
    cos, sin = cos_sin.chunk(2, -1)
    a, b, rest = x.tensor_split([cos.shape[-1], cos_sin.shape[-1]], -1)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return rounded(left * right, dtype if native else torch.float32)

    rotated = [product(a, cos) - product(b, sin), product(b, cos) + product(a, sin), rest]
    return rounded(torch.cat(rotated, -1), dtype)


def _region_ending_at(last: Tensor) -> Tensor:
    return last[:, None] - _LAST + arange(REGION_TOKENS, last)


def _put_summaries(mean: Tensor, slots: Tensor, regions: Tensor, where: Tensor) -> None:
    """Pool `[n, 8, 512]` keys and logits, and store each result as the summary of its slot."""
    keys, logits = regions.chunk(2, -1)
    weights = torch.exp(logits - logits.amax((1, 2), keepdim=True))
    pooled = (weights * keys).sum(1) / weights.sum(1).clamp(min=1e-20)
    region, per_page = slots // REGION_TOKENS, mean.shape[1]
    put(mean, (region // per_page, region % per_page), to_fp8(pooled.bfloat16()).view(torch.uint8), where)


def _score_summaries(query: Tensor, weights: Tensor, mean: Tensor, table: Tensor, scores: Tensor) -> None:
    """Fill `scores` `[requests, rows, regions]` from the queries of those rows, in token and group order."""
    requests, rows, width = scores.shape
    heads, per_page = query.shape[2], mean.shape[1]
    queries, weights = query.double().reshape(requests, rows, heads, -1), weights.reshape(requests, rows, -1)
    listed = min(width, table.shape[1] * per_page)
    scores[..., listed:] = 0
    for columns in chunks(listed, requests * max(CHANNELS, rows * heads)):
        region = arange(columns, query)
        summaries = take(mean, table[:, region // per_page], region % per_page)
        scores[..., columns] = _weighted_relu(queries, weights, summaries)


def _weighted_relu(queries: Tensor, weights: Tensor, key_bytes: Tensor) -> Tensor:
    """`[B, rows, n]`, from queries `[B, rows, heads, D]` and FP8 keys `[B, n, D]`."""
    dots = dot(queries.double().flatten(1, 2), key_bytes.view(FP8)).unflatten(1, queries.shape[1:3])
    return dots.relu_().mul_(weights[..., None]).sum(2)
