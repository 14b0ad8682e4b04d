"""AMD's intrinsics: ids, moves between lanes, buffers, byte permutes and matrix products."""

import re
from functools import partial

import numpy as np
import torch

from . import instructions
from .formats import FP8, GLOBAL, LANES, LDS, Fault, Type, to_bytes

_MODELS = {}
_LANE = np.arange(LANES)
model_of = partial(instructions.model_of, models=_MODELS)


def _models(*names):
    return instructions.models(*(f"llvm.amdgcn.{name}" for name in names), table=_MODELS)


_models("sched", "s.setprio", "s.waitcnt", "wave.barrier", "asyncmark", "wait.asyncmark")(instructions.ignore)
_models("s.setreg")(instructions.ignore)  # Triton sets the mode in which FP8 conversions saturate.
_models("rsq")(instructions.on_floats(lambda value: value**-0.5))
_models("rcp")(instructions.on_floats(np.reciprocal))
_models("sqrt")(instructions.on_floats(np.sqrt))
_models("exp2")(instructions.on_floats(np.exp2))


@_models("s.barrier")
def _barrier(waves, instruction):
    waves.barrier()


@_models("workgroup.id")
def _workgroup_id(waves, instruction):
    return waves.workgroup_id("xyz".index(instruction.operation[-1])).astype(np.uint32)


@_models("workitem.id.x")
def _thread_id(waves, instruction):
    return waves.thread_id().astype(np.uint32)


@_models("implicitarg.ptr")
def _hidden_arguments(waves, instruction):
    return np.zeros((1, 1), np.uint64)


def _from_lanes(waves, value, sources):
    """`sources` is the lane that each lane reads."""
    rows = np.arange(len(waves.active))[:, None]
    if (waves.active & ~waves.active[rows, sources]).any():
        raise Fault("a lane reads one that is not active")
    return waves.spread(value)[rows, sources]


def _uniform(waves, value):
    """What the hardware keeps in a scalar register."""
    first = _read_first_lane(waves, None, value)
    if (waves.spread(value != first)[waves.active]).any():
        raise Fault("the lanes disagree on a scalar operand")
    return first


@_models("readfirstlane")
def _read_first_lane(waves, instruction, value):
    return _from_lanes(waves, value, waves.active.argmax(1)[:, None])


@_models("readlane")
def _read_lane(waves, instruction, value, lane):
    if ((lane := _uniform(waves, lane)) >= LANES).any():
        raise Fault(f"there is no lane {lane.max()}")
    return _from_lanes(waves, value, lane)


@_models("ballot.i64")
def _ballot(waves, instruction, condition):
    return np.packbits(condition & waves.active, 1, bitorder="little").view(np.uint64)


@_models("ds.bpermute")
def _gather(waves, instruction, byte, value):
    return _from_lanes(waves, value, byte // 4 % LANES)


@_models("ds.swizzle")
def _swizzle(waves, instruction, value, pattern):
    """Within each 32 lanes, the source is `(lane & a | b) ^ c`, for three fields of five bits."""
    if (pattern := pattern.item()) >> 15:
        raise Fault(f"no model of the swizzle {pattern:#x}")
    return _from_lanes(waves, value, _LANE & 32 | ((_LANE & pattern | pattern >> 5) ^ pattern >> 10) & 31)


@_models("permlane16.swap", "permlane32.swap")
def _swap_halves(waves, instruction, first, second, *flags):
    """The odd runs of 16 or 32 lanes in `first` change places with the even runs in `second`."""
    run = 16 if "16" in instruction.operation else 32
    odd, (other_first, other_second) = (
        _LANE & run > 0,
        [_from_lanes(waves, v, _LANE ^ run) for v in (first, second)],
    )
    return np.stack([np.where(odd, other_second, first), np.where(odd, second, other_first)], 2)


def _dpp_sources(control):
    """A source outside the wave, or for most controls outside the row of 16, is -1."""
    row, place, count = _LANE & ~15, _LANE & 15, control & 15
    if control < 0x100:  # quad_perm
        return _LANE & ~3 | control >> 2 * (_LANE & 3) & 3
    if control < 0x120:  # row_shl, row_shr
        moved = place + count if control < 0x110 else place - count
        return np.where(moved // 16 == 0, row + moved, -1)
    if control < 0x130:  # row_ror
        return row + (place - count) % 16
    others = {
        0x138: _LANE - 1,  # wave_shr:1
        0x140: _LANE ^ 15,  # row_mirror
        0x141: _LANE ^ 7,  # row_half_mirror
        0x142: row - 1,  # row_bcast:15
        0x143: np.where(_LANE < 32, -1, 31),  # row_bcast:31
    }
    if control not in others:
        raise Fault(f"no model of the DPP control {control:#x}")
    return others[control]


@_models("update.dpp")
def _dpp(waves, instruction, old, value, control, rows, banks, zero_if_missing):
    sources = _dpp_sources(control.item())
    found = (sources >= 0) & waves.active[:, sources]
    moved = np.where(found, waves.spread(value)[:, sources], 0 if zero_if_missing.item() else old)
    return np.where(rows.item() >> _LANE // 16 & banks.item() >> _LANE // 4 % 4 & 1, moved, old)


@_models("perm")
def _permute_bytes(waves, instruction, high, low, selector):
    """Selectors 8 to 11 spread the sign of an odd byte, 12 gives 0, and higher ones give 0xFF."""
    pool, selectors = high.astype(np.uint64) << 32 | low, to_bytes(selector)
    picked = (pool[..., None] >> selectors * 8).astype(np.uint8)
    if (selectors > 7).any():
        signs = (pool[..., None] >> (selectors % 4 * 16 + 15) & 1).astype(np.uint8) * 255
        picked = np.select([selectors < 8, selectors < 12, selectors == 12], [picked, signs, 0 * signs], 255)
    return instruction.kind.from_bytes(picked)


@_models("make.buffer.rsrc")
def _make_buffer(waves, instruction, address, stride, size, flags):
    if stride.any():
        raise Fault("no model of a strided buffer")
    return np.stack([_uniform(waves, address), _uniform(waves, size).astype(np.uint32)], 2)


def _in_buffer(waves, kind, buffer, offset, base):
    """The addresses, and the lanes that are in range. Whether `base` counts in the check must not matter."""
    address, size = buffer[..., 0], buffer[..., 1]
    inside, whole = offset < size, offset.astype(np.uint64) + base + kind.size <= size
    if (waves.active & inside & ~whole).any():
        raise Fault("an access crosses the end of its buffer")
    return address + offset + base, inside


@_models("raw.ptr.buffer.load")
def _buffer_load(waves, instruction, buffer, offset, base, cache_policy):
    addresses, inside = _in_buffer(waves, instruction.kind, buffer, offset, base)
    return waves.load(GLOBAL, addresses, instruction.kind, inside)


@_models("raw.ptr.buffer.store")
def _buffer_store(waves, instruction, value, buffer, offset, base, cache_policy):
    addresses, inside = _in_buffer(waves, instruction.kinds[0], buffer, offset, base)
    waves.store(GLOBAL, addresses, value, inside)


@_models("global.load.async.lds")
def _copy_to_lds(waves, instruction, source, target, size, offset, cache_policy):
    """The lanes' pieces land one after another, from one address for the whole wave."""
    pieces = waves.load(GLOBAL, source + offset, Type("i8", (size.item(),)))
    waves.store(LDS, _read_first_lane(waves, None, target) + offset + _LANE.astype(np.uint32) * size, pieces)


def _power_of_two(scale):
    """Only the exponent of a conversion's scale counts."""
    return (scale.view(np.uint32) & 0x7F800000).view(np.float32)[..., None]


@_models("cvt.scalef32.pk.f32.fp8", "cvt.scalef32.pk.f16.fp8", "cvt.scalef32.pk.bf16.fp8")
def _widen_fp8(waves, instruction, word, scale, upper):
    pair = FP8[waves.arch][to_bytes(word >> 16 * upper.item())[..., :2]]
    return instruction.kind.rounded(pair * _power_of_two(scale))


@_models("cvt.scalef32.pk.fp8.f32")
def _narrow_to_fp8(waves, instruction, halves, first, second, scale, upper):
    """It saturates, in the mode that Triton sets."""
    numbers = np.stack(np.broadcast_arrays(first, second), 2) / _power_of_two(scale)
    pair = torch.from_numpy(numbers.clip(-448, 448)).to(torch.float8_e4m3fn).view(torch.uint16).numpy()
    return np.where(np.arange(2) == upper.item(), pair, halves)


def _matrices(waves, operand, element, side):
    """[waves, blocks, side, K]. Lane l has row `l % side`, of run `l // side` of K, or of that block."""
    data = to_bytes(waves.spread(operand))
    if element in ("fp8", "f8f6f4"):
        numbers = FP8[waves.arch][data]
    else:
        kind = Type({"f16": "half", "bf16": "bfloat", "f32": "float"}[element], (-1,))
        numbers = kind.numbers(kind.from_bytes(data))
    runs = numbers.reshape(len(data), LANES // side, side, -1).astype(np.float64)
    return runs if side == 4 else runs.swapaxes(1, 2).reshape(len(data), 1, side, -1)


@_models("mfma")
def _matrix_product(waves, instruction, first, second, sums, *modifiers):
    """Register r of lane l is column `l % side` of row `8 * (r // 4) + 4 * (l // side) + r % 4`.

    The rows of the blocks follow each other. `cbsz` and `abid` give one block of `first` to several products.
    """
    shape = re.search(r"\.f32\.(4|16|32)x\1x\d+\.?(fp8(?=\.fp8)|f8f6f4|b?f16|f32)", instruction.operation)
    cbsz, abid, *others = (modifier.max() for modifier in modifiers)
    if not shape or any(others) or (shape[1] != "4" and (cbsz or abid)):
        raise Fault("no model of this matrix product")
    if not waves.active.all():
        raise Fault("only some lanes of a wave reach this matrix product")
    side, register = int(shape[1]), np.arange(sums.shape[2])
    left, right = (_matrices(waves, operand, shape[2], side) for operand in (first, second))
    left = left[:, (np.arange(left.shape[1]) >> cbsz << cbsz) + abid]
    product = (left @ right.swapaxes(2, 3)).reshape(len(left), -1, side)
    rows = register // 4 * 8 + register % 4 + (_LANE // side * 4)[:, None]
    return (product[:, rows, (_LANE % side)[:, None]] + sums).astype(np.float32)
