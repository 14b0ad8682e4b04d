"""Cases of `ple_conv` and `ple_gate_conv`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...arguments import BF16, FP16, FP32, INT32
from ...ops.ple import NULL_SLOT, Mode, history_length
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, packed, padded, permuted, pooled, sliced, stepped, unaligned
from . import ple_gate
from ._shared import HUGE, ODD_METADATA, scattered, starts_of, unwritten, vector
from .ple_gate import PRODUCTION, activations

CHANNELS_LAST = permuted(0, 2, 1)
COUNTS: dict[Mode, list[int]] = {"decode": [1, 1, 1], "spec": [4, 1, 3], "prefill": [21, 2]}


def _batch(
    draw: Draw,
    channels: int,
    dtype: torch.dtype,
    *,
    mode: Mode,
    counts: Sequence[int] | None = None,
    padding: int = 0,
    taps: int = 4,
    dilation: int = 3,
    drafts: int = 4,
    state_dtype: torch.dtype | None = None,
    spare_entries: int = 0,
    slots: Sequence[int] | None = None,
    fresh: Sequence[int] | None = None,
    accepted: Sequence[int] | None = None,
    starts: Sequence[int] | None = None,
    other_rows: int | None = None,
    token_rows: Sequence[int] | None = None,
) -> tuple[int, Arguments]:
    """The number of rows, and what both ops take. What must not be read is NaN.

    `fresh` lists the requests without an initial state. With `other_rows`, tokens are scattered among rows.
    """
    counts = COUNTS[mode] if counts is None else counts
    requests, tokens = len(counts), sum(counts) + padding
    rows = tokens + (other_rows or 0)
    window = history_length(taps, dilation) + (drafts - 1 if mode == "spec" else 0) + spare_entries
    state = activations(draw, requests + 2, channels, window, dtype=state_dtype or dtype)
    state_indices = draw.permutation(requests + 1)[:requests] + 1 if slots is None else vector(slots)
    has_state = torch.ones(requests, dtype=torch.bool)
    has_state[list(fresh or ())] = False
    state[NULL_SLOT] = math.nan
    if fresh and mode != "spec":
        state[state_indices[list(fresh)].long()] = math.nan
    token_indices = None if other_rows is None else draw.permutation(rows)[:tokens]
    return rows, {
        "conv_state": state,
        "conv_weights": draw.normal(channels, taps, dtype=dtype, scale=0.5),
        "state_indices": state_indices.to(INT32),
        "mode": mode,
        "dilation": dilation,
        "query_start_loc": None if mode == "decode" else vector(starts) if starts else starts_of(counts),
        "num_accepted_tokens": vector(accepted or scattered(requests, drafts, 1)) if mode == "spec" else None,
        "has_initial_states": has_state if fresh or mode == "prefill" else None,
        "spec_query_len": drafts,
        "token_indices": vector(token_rows) if token_rows else token_indices,
    }


def conv(
    draw: Draw,
    *,
    streams: int = 2,
    width: int = 32,
    dtype: torch.dtype = BF16,
    extra: bool = False,
    **batch: Any,
) -> Arguments:
    """`extra` leaves out `outer_residual`."""
    rows, arguments = _batch(draw, streams * width, dtype, **batch)
    inputs, residual, outer = (activations(draw, rows, streams * width, dtype=dtype) for _ in range(3))
    if batch["mode"] == "decode" and batch.get("other_rows") is None:
        inputs[: len(arguments["state_indices"])][arguments["state_indices"][:rows] == NULL_SLOT] = math.nan
    return arguments | {"inputs": inputs, "residual": residual, "outer_residual": None if extra else outer}


def gate_conv(
    draw: Draw,
    *,
    streams: int = 2,
    width: int = 32,
    dtype: torch.dtype = BF16,
    extra: bool = False,
    **batch: Any,
) -> Arguments:
    """`extra` asks for `normed_output`."""
    rows, arguments = _batch(draw, streams * width, dtype, **batch)
    given = {"output": arguments["token_indices"] is not None, "normed_output": extra}
    buffers = {name: unwritten(rows, streams * width, dtype=dtype) for name in given if given[name]}
    return arguments | buffers | ple_gate.build(draw, rows=rows, streams=streams, width=width, dtype=dtype)


BUILDERS = {"ple_conv": conv, "ple_gate_conv": gate_conv}
_add = case_table(BUILDERS)


def add(mode: Mode, name: str, layouts: dict[str, Any] | None = None, /, **settings: Any) -> None:
    _add(f"{mode}-{name}", mode=mode, layouts={"conv_state": CHANNELS_LAST} | (layouts or {}), **settings)


_ROWS = "inputs", "residual", "outer_residual", "key", "value", "hidden", "output", "normed_output"
_UNALIGNED = {**dict.fromkeys(_ROWS, sliced), "conv_weights": unaligned}

for mode, counts in COUNTS.items():
    add(mode, "plain")
    add(mode, "no-requests", counts=[])
    add(mode, "only-padding", counts=[], padding=2)
    add(mode, "padding", counts=counts[1:], padding=5 if mode == "spec" else 2)
    add(mode, "null-slots", counts=[min(counts[0], 4)] * 3, slots=[0, 2, 0])
    add(mode, "slots-outside-the-pool", counts=[1] * 4, slots=[-1, 6, 5, HUGE])
    add(mode, "fresh-requests", counts=[min(counts[0], 4), counts[1]], fresh=[0])
    add(mode, "window-last", {"conv_state": packed}, spare_entries=2, counts=counts[:2])
    add(
        mode,
        "pooled-and-padded",
        {"conv_state": permuted(0, 2, 1, within=pooled), **dict.fromkeys(_ROWS, padded)},
        counts=counts[1:],
        spare_entries=3,
    )
    add(mode, "far-slots", {"conv_state": permuted(0, 2, 1, within=far_apart)}, counts=[1, 1], slots=[3, 1])
    mapped: dict[str, Any] = {"dtype": FP16, "state_dtype": FP32, "extra": True}
    add(mode, "mapped-fp16-with-fp32-state", other_rows=3, padding=1, **mapped)
    add(mode, "rows-outside", counts=[1] * 3, other_rows=1, token_rows=[-1, 2, 4], in_range=False, **mapped)
    add(
        mode,
        "odd-everything",
        {"conv_state": permuted(0, 2, 1, within=sliced), **_UNALIGNED},
        streams=1,
        width=37,
        taps=3,
        dilation=2,
        drafts=5,
        **ODD_METADATA,
    )
    add(mode, "one-tap", taps=1, counts=[min(count, 5) for count in counts[:2]])
    serving: dict[str, Any] = {**PRODUCTION, "size": Size.PRODUCTION}
    many = {"decode": [1] * 255, "spec": scattered(64, 4), "prefill": [1500, 0, 7, 1, 513, 64, 9]}[mode]
    add(mode, "serving", counts=many, padding=3, **serving)
    add(mode, "serving-window-last", {"conv_state": packed}, counts=many[-6:], **serving)

add("decode", "longer-vectors", counts=[1] * 4, padding=-2)
add("decode", "strided-state-and-weights", {"conv_state": stepped, "conv_weights": permuted(1, 0)})
add("decode", "serving-32", counts=[1] * 32, fresh=[5], **PRODUCTION, size=Size.PRODUCTION)
add("decode", "serving-one", counts=[1], **PRODUCTION, size=Size.PRODUCTION)
add("decode", "each-rounding", counts=[1] * 60)
add("decode", "sliced-stream", counts=[1], streams=1, width=1032, taps=3, dilation=1)

add("spec", "each-accepted-count", counts=[2] * 6, accepted=[0, 1, 2, 3, 4, 9])
add("spec", "empty-requests", counts=[0, 2, 0, 0, 4, 0])
add("spec", "longer-vectors", counts=[2, 3, 1], starts=[0, 2, 5])
add("spec", "more-starts-than-slots", counts=[2, 3, 1], slots=[2, 1])
add("spec", "replayed", counts=[4, 0, 0, 0], captured_with={"query_start_loc": [0, 1, 2, 3, 4]})
add("spec", "one-draft", counts=[1, 1], drafts=1)
add("spec", "long-window", counts=[7, 3], drafts=7, taps=5, dilation=6, size=Size.MEDIUM)

add("prefill", "round-the-history", counts=[8, 9, 10], streams=1)
add("prefill", "round-a-span", counts=[15, 16, 17], streams=1)
add("prefill", "empty-requests", counts=[0, 2, *[0] * 16, 3, 0], streams=1)
add("prefill", "longer-vectors", counts=[2, 3, 1], starts=[0, 2, 5])
add("prefill", "more-starts-than-slots", counts=[2, 3, 1], slots=[2, 1])
add("prefill", "starts-past-the-tokens", counts=[2, 3], starts=[0, 2, HUGE], in_range=False)
add("prefill", "replayed", counts=[4, 0, 0, 0], captured_with={"query_start_loc": [0, 1, 2, 3, 4]})
add("prefill", "long-window", counts=[70, 23, 25], taps=5, dilation=6, size=Size.MEDIUM)
add(
    "prefill",
    "many-requests",
    counts=scattered(300, 40),
    padding=70,
    fresh=range(0, 300, 3),
    size=Size.MEDIUM,
)
