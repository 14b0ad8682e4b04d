"""Who does what in the decode scorer: the columns of a group of requests, and the pages that a wave reads.

A group is up to 16 neighbouring requests, whose query vectors are its 64 columns. Members that have the same
page at the same block take turns to read it, and the reader scores it for all of them.
"""

import math
from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx

from dispatch.ops.minimax_m3 import INITIAL_SCORE, LOCAL_SCORE

from .blocks import block_count, request_length, visible_tokens
from .integers import least, quotient
from .memory import View, address_of, load, load_clamped, store
from .wave import LANES, ballot, count_bits, lowest_bit, my_lane, of_lane

COLUMNS = LANES
MEMBERS = 16
_LOOKUPS_IN_FLIGHT = 8


class Call(NamedTuple):
    q: View
    cache: View
    score: View
    table: View
    seq_lens: View
    owners: View | None
    """In context-parallel scoring: the elements from `score` to the scores of each rank's heads."""
    requests: fx.Int32
    heads: fx.Int32
    query_len: fx.Int32
    members: fx.Int32
    """The size of a full group."""
    runs: fx.Int32
    """The waves that share a request's blocks."""
    pages: fx.Int32
    width: fx.Int32
    init_blocks: fx.Int32
    local_blocks: fx.Int32
    rank: fx.Int32
    ranks: fx.Int32
    arch: str


class Group(NamedTuple):
    first: fx.Int32
    """Its first request."""
    size: fx.Int32
    me: fx.Int32
    """The member whose blocks this workgroup goes through."""
    blocks: fx.Int32
    """Lane m has the blocks of member m, or 0 if there is none."""


class Column(NamedTuple):
    """The query vector whose scores a lane writes. A column past the group's last member is never wanted."""

    member: fx.Int32
    visible: fx.Int32
    query: fx.Int64
    scores: fx.Int64


def find_group(call: Call) -> Group:
    first = quotient(fx.block_idx.x, call.members) * call.members
    size = least(call.members, call.requests - first)
    blocks = block_count(request_length(call.seq_lens, first + least(my_lane(), size - 1)))
    return Group(first, size, fx.block_idx.x - first, (my_lane() < size).select(least(blocks, call.width), 0))


def find_column(call: Call, group: Group) -> Column:
    """Grid axis z counts off the columns of a request that has more than 64."""
    place = fx.block_idx.z * COLUMNS + my_lane()
    group_row = quotient(place, call.heads)
    member = quotient(group_row, call.query_len)
    token = group_row - member * call.query_len
    request = group.first + least(member, group.size - 1)
    visible = visible_tokens(request_length(call.seq_lens, request), token, call.query_len)
    row, head = request * call.query_len + token, place - group_row * call.heads
    return Column(least(member, MEMBERS), visible, address_of(call.q, row, head), _scores_of(call, head, row))


def _scores_of(call: Call, head: fx.Int32, row: fx.Int32) -> fx.Int64:
    if call.owners is None:
        return address_of(call.score, head, row)
    heads_each = quotient(call.heads, call.ranks)
    owner = quotient(head, heads_each)
    return address_of(call.score, head - owner * heads_each, row) + load(call.owners, owner) * 4


def block_at(call: Call, slot: fx.Int32) -> fx.Int32:
    """A slot is a column of `score`. With one rank, it is the block."""
    return slot * call.ranks + call.rank


def is_scored(call: Call, block: fx.Int32, seen: fx.Int32) -> fx.Boolean:
    """Whether a row that sees `seen` blocks gets a product for this one, and not a fixed score."""
    return (block >= call.init_blocks) & (block < seen - call.local_blocks)


@flyc.jit
def write_fixed_scores(call: Call, group: Group, column: Column, slot: fx.Int32, live: fx.Boolean) -> None:
    """Each lane has a block here, and the wave goes through the request's own columns."""
    block, columns = block_at(call, slot), ballot(column.member == group.me)
    fewest_seen = block_count(of_lane(column.visible, lowest_bit(columns)))
    columns = (ballot(live & ~is_scored(call, block, fewest_seen)) != 0).select(columns, fx.Int64(0))
    while columns != 0:
        visible, scores = [of_lane(field, lowest_bit(columns)) for field in (column.visible, column.scores)]
        seen = block_count(visible)
        forced = (block >= seen - call.local_blocks).select(LOCAL_SCORE, INITIAL_SCORE)
        if live & ~is_scored(call, block, seen):
            store(scores + fx.Int64(slot) * 4, (block < seen).select(forced, -math.inf))
        columns = columns & columns - 1


@flyc.jit
def plan_reads(
    call: Call, group: Group, slot: fx.Int32, live: fx.Boolean
) -> tuple[fx.Int64, fx.Int32, fx.Int32]:
    """For a block in each lane: the lanes whose page this wave reads, the page, and the members it serves."""
    block = block_at(call, slot)
    page, sharers = _page_of(call, group, group.me, block), fx.Int32(0)
    for batch in range(0, group.size, _LOOKUPS_IN_FLIGHT):
        for step in fx.range_constexpr(_LOOKUPS_IN_FLIGHT):
            member = fx.Int32(batch) + step
            needs = is_scored(call, block, of_lane(group.blocks, member))
            sharers = sharers | fx.Int32(needs & (_page_of(call, group, member, block) == page)) << member
    me = fx.Int32(1) << group.me
    turn = fx.Uint32(slot) % fx.Uint32(count_bits(sharers | me))
    return ballot(live & (sharers & me != 0) & (turn == count_bits(sharers & me - 1))), page, sharers


def _page_of(call: Call, group: Group, member: fx.Int32, block: fx.Int32) -> fx.Int32:
    """A page that does not exist reads as one that does. Its scores are unspecified."""
    request = group.first + least(member, group.size - 1)
    return load_clamped(call.table, call.pages - 1, request, least(block, call.width - 1))
