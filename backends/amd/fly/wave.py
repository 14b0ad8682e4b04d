"""Operations across the 64 lanes of a wave. Every lane must reach them together."""

import flydsl.expr as fx
from flydsl.expr import rocdl
from flydsl.expr.typing import T

from ...common.hip import WAVE_THREADS

LANES = WAVE_THREADS
_SHIFT_WAVE_UP = 0x138
"""The DPP control `wave_shr:1`."""


def my_lane() -> fx.Int32:
    return fx.thread_idx.x & LANES - 1


def ballot(condition: fx.Boolean) -> fx.Int64:
    """A mask of the lanes where it holds."""
    return fx.Int64(rocdl.ballot(T.i64, condition))


def count_bits(mask: fx.Numeric) -> fx.Int32:
    return fx.Int32(fx.math.ctpop(mask))


def lowest_bit(mask: fx.Numeric) -> fx.Int32:
    return fx.Int32(fx.math.cttz(mask))


def highest_lane(mask: fx.Int64) -> fx.Int32:
    return LANES - 1 - fx.Int32(fx.math.ctlz(mask))


def of_lane(value: fx.Numeric, lane: fx.Int32 | int) -> fx.Numeric:
    """One lane's value, in scalar registers. `lane` is the same for the whole wave."""
    return type(value)(rocdl.readlane(type(value).ir_type, value, fx.Int32(lane)))


def gathered(value: fx.Numeric, lane: fx.Int32) -> fx.Numeric:
    """Each lane reads the 32-bit value of a lane of its own choice."""
    return fx.Int32(rocdl.ds_bpermute(T.i32, lane * 4, value.bitcast(fx.Int32))).bitcast(type(value))


def of_previous_lane(value: fx.Numeric, first: fx.Numeric) -> fx.Numeric:
    """Lane 0, which has none before it, gets `first`."""
    moved = rocdl.update_dpp(T.i32, first.ir_value(), value.ir_value(), _SHIFT_WAVE_UP, 0xF, 0xF, False)
    return type(value)(moved)
