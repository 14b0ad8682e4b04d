"""Integer arithmetic that not every supported FlyDSL release has."""

import flydsl.expr as fx


def least(first: fx.Numeric, second: fx.Numeric | int) -> fx.Numeric:
    return (first < second).select(first, second)


def greatest(first: fx.Numeric, second: fx.Numeric | int) -> fx.Numeric:
    return (first > second).select(first, second)


def quotient(dividend: fx.Int32, divisor: fx.Int32 | int) -> fx.Int32:
    """Of numbers that are not negative, for which an unsigned division is the shorter code."""
    return fx.Int32(fx.Uint32(dividend) // fx.Uint32(divisor))
