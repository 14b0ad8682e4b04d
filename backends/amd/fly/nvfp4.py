"""From an NVFP4 page to dot products on the FP8 matrix units.

A tile is 16 tokens or 16 query vectors. Lane l holds dimensions 32 * (l // 16) and up of number l % 16, as
8 words. In each 8 dimensions the even ones come first, because that is how the nibbles of a word come apart.

gfx942 reads FP8 bytes as e4m3fnuz, in which each e4m3fn byte is worth half as much and 0x80 is NaN, not -0.
So there no operand may hold 0x80, and a sum is multiplied by 4.
"""

from typing import Any

import flydsl.expr as fx
from flydsl.expr import rocdl
from flydsl.expr.typing import T

from dispatch.ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, NVFP4_CODE_BYTES, NVFP4_GROUP

from .integers import least
from .memory import load_from, shared_words

TILE = 16
PAGE_TILES = BLOCK_TOKENS // TILE
TABLE_ROWS = 256
"""The key table has a row for each scale byte, and in it the FP8 key of each code."""

_CODE_BYTES = KEY_WIDTH // 2
_SCALE_BYTES = KEY_WIDTH // NVFP4_GROUP
_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_LARGEST_FP8 = 0x7E
_SIGNS = 0x80808080 - 2**32
_SIZES = 0x7F7F7F7F

Words = list[fx.Int32]
PackedTile = tuple[fx.Vector, fx.Uint16]
"""A lane's 32 codes, and their two scales."""


def is_fnuz(arch: str) -> bool:
    return arch == "gfx942"


def table_row_words(arch: str) -> int:
    """Flipping a sign could make 0x80, so on gfx942 a row lists the negative codes too."""
    return 4 if is_fnuz(arch) else 2


def fill_table_row(table: fx.Pointer, scale: fx.Int32, arch: str) -> None:
    sign = (scale >> 7) * _SIGNS
    keys = [_rounded_product(scale & 0x7F, magnitude) for magnitude in _MAGNITUDES]
    row = [(keys[at] | keys[at + 1] << 8 | keys[at + 2] << 16 | keys[at + 3] << 24) ^ sign for at in (0, 4)]
    if is_fnuz(arch):
        row = [_without_negative_zero(word ^ flip) for flip in (0, _SIGNS) for word in row]
    shared_words(table, scale * (4 * len(row)), len(row)).store(_vector(row))


def query_operand(words: Words, arch: str) -> Words:
    """Consecutive dimensions of an FP8 query, in the order and the flavour of the keys."""
    pairs = zip(words[0::2], words[1::2], strict=True)
    ordered = [_pick(low, high, order) for low, high in pairs for order in (0x06040200, 0x07050301)]
    return [_without_negative_zero(word) for word in ordered] if is_fnuz(arch) else ordered


def load_tile(page: Any, tile: int, lane: fx.Int32) -> PackedTile:
    token, part = lane & TILE - 1, lane >> 4
    codes_at = token * _CODE_BYTES + part * 16, tile * TILE * _CODE_BYTES
    scales_at = token * _SCALE_BYTES + part * 2, NVFP4_CODE_BYTES + tile * TILE * _SCALE_BYTES
    rocdl.sched_barrier(0)  # Loads return in order, so they must be issued in the order of their use.
    codes = load_from(page, T.vec(4, T.i32), *codes_at, streaming=True)
    return fx.Vector(codes), fx.Uint16(load_from(page, T.i16, *scales_at, streaming=True))


def table_rows(table: fx.Pointer, packed: PackedTile, arch: str) -> list[fx.Vector]:
    scales, size = fx.Int32(packed[1]), table_row_words(arch)
    rows = [shared_words(table, scale * (4 * size), size) for scale in (scales & 0xFF, scales >> 8)]
    return [fx.Vector(row.load(T.vec(size, T.i32))) for row in rows]


def key_operand(rows: list[fx.Vector], packed: PackedTile, arch: str) -> Words:
    return [key for word in range(4) for key in _look_up(rows[word // 2], fx.Int32(packed[0][word]), arch)]


def dots(keys: Words, queries: Words, arch: str) -> list[fx.Float32]:
    """Lane l gets query l % 16 times four tokens, from 4 * (l // 16) on. See `true_size`."""
    kind, sums = T.vec(4, T.f32), fx.Vector.filled(4, 0.0, fx.Float32)
    if is_fnuz(arch):
        first, second = (_vector(words).bitcast(fx.Int64) for words in (keys, queries))
        for step in range(4):
            sums = fx.Vector(rocdl.mfma_f32_16x16x32_fp8_fp8(kind, [first[step], second[step], sums]))
    else:
        unscaled = 0, fx.Int32(0)
        operands = [_vector(keys), _vector(queries), sums, 0, 0, *unscaled, *unscaled]
        sums = fx.Vector(rocdl.mfma_scale_f32_16x16x128_f8f6f4(kind, operands))
    return [fx.Float32(sums[place]) for place in range(4)]


def true_size(dot: fx.Float32, arch: str) -> fx.Float32:
    return dot * 4.0 if is_fnuz(arch) else dot


def _look_up(row: fx.Vector, codes: fx.Int32, arch: str) -> Words:
    """The keys of a word's even codes, then of its odd ones."""
    magnitudes = codes & 0x07070707, codes >> 4 & 0x07070707
    positive = [_pick(row[0], row[1], each) for each in magnitudes]
    if not is_fnuz(arch):
        return [positive[0] ^ codes << 4 & _SIGNS, positive[1] ^ codes & _SIGNS]
    negative = [_pick(row[2], row[3], each) for each in magnitudes]
    by_sign = [codes >> shift & 0x04040404 | 0x03020100 for shift in (1, 5)]
    return [_pick(*choices) for choices in zip(positive, negative, by_sign, strict=True)]


def _rounded_product(scale: fx.Int32, magnitude: float) -> fx.Int32:
    """An FP8 byte times a number, as an FP8 byte: saturated, with ties to even.

    Shifted up by 20, the byte is an fp32 that is 2¹²⁰ times smaller, whose subnormals line up with FP8's.
    """
    product = ((scale << 20).bitcast(fx.Float32) * float(magnitude)).bitcast(fx.Int32)
    return least(product + 0x7FFFF + (product >> 20 & 1) >> 20, _LARGEST_FP8)


def _without_negative_zero(word: fx.Int32) -> fx.Int32:
    """Adding 0x7F to a byte's size sets its top bit unless it is 0."""
    return word & ((word & _SIZES) + _SIZES | _SIZES)


def _pick(low: fx.Int32, high: fx.Int32, selector: fx.Int32 | int) -> fx.Int32:
    """Each byte of `selector`, from 0 to 7, names a byte of `high:low`."""
    return fx.Int32(rocdl.perm_b32(fx.Int32(high), fx.Int32(low), fx.Int32(selector)))


def _vector(words: Words) -> fx.Vector:
    return fx.Vector.from_elements(words, fx.Int32)
