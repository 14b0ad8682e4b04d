"""AMD's intrinsics: ids, moves between lanes, buffers, byte permutes and matrix products."""

import re
from functools import partial

import numpy as np

from . import instructions
from .formats import FP8, LANES, Fault, Type, to_bytes

_MODELS = {}
_LANE = np.arange(LANES)
_GLOBAL = 1
model_of = partial(instructions.model_of, models=_MODELS)


def _models(*names):
    return instructions.models(*(f"llvm.amdgcn.{name}" for name in names), table=_MODELS)


_models("sched", "s.setprio", "s.waitcnt", "wave.barrier")(instructions.ignore)


@_models("s.barrier")
def _barrier(waves, instruction):
    waves.barrier()


@_models("workgroup.id")
def _workgroup_id(waves, instruction):
    return waves.workgroup_id("xyz".index(instruction.operation[-1])).astype(np.uint32)


@_models("workitem.id.x")
def _thread_id(waves, instruction):
    return waves.thread_id().astype(np.uint32)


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
        picked = np.select([selectors < 8, selectors < 12, selectors == 12], [picked, signs, 0], 255)
    return instruction.kind.from_bytes(picked)


@_models("make.buffer.rsrc")
def _make_buffer(waves, instruction, address, stride, size, flags):
    if stride.any():
        raise Fault("no model of a strided buffer")
    return np.stack([_uniform(waves, address), _uniform(waves, size).astype(np.uint32)], 2)


@_models("raw.ptr.buffer.load")
def _buffer_load(waves, instruction, buffer, offset, base, cache_policy):
    """Out of range, a load gives 0. AMD's manuals differ on whether `base` counts, so that must not matter."""
    address, size, kind = buffer[..., 0], buffer[..., 1], instruction.kind
    inside, whole = offset < size, offset.astype(np.uint64) + base + kind.size <= size
    if (waves.active & inside & ~whole).any():
        raise Fault("a load crosses the end of its buffer")
    return waves.load(_GLOBAL, address + offset + base, kind, inside)


def _matrix(waves, operand, element, side):
    """[waves, side, K]. Lane l holds row `l % side`, and run `l // side` of K."""
    data = to_bytes(waves.spread(operand))
    if element in ("fp8", "f8f6f4"):
        numbers = FP8[waves.arch][data]
    else:
        kind = Type({"f16": "half", "bf16": "bfloat", "f32": "float"}[element], (-1,))
        numbers = kind.numbers(kind.from_bytes(data))
    runs = numbers.reshape(len(data), LANES // side, side, -1).astype(np.float64)
    return runs.swapaxes(1, 2).reshape(len(data), side, -1)


@_models("mfma")
def _matrix_product(waves, instruction, first, second, sums, *modifiers):
    """Register r of lane l is column `l % side` of row `8 * (r // 4) + 4 * (l // side) + r % 4`."""
    shape = re.search(r"\.f32\.(16|32)x\1x\d+\.?(fp8(?=\.fp8)|f8f6f4|b?f16|f32)", instruction.operation)
    if not shape or any(modifier.any() for modifier in modifiers):
        raise Fault("no model of this matrix product")
    if not waves.active.all():
        raise Fault("only some lanes of a wave reach this matrix product")
    side, register = int(shape[1]), np.arange(sums.shape[2])
    product = _matrix(waves, first, shape[2], side) @ _matrix(waves, second, shape[2], side).swapaxes(1, 2)
    rows = register // 4 * 8 + register % 4 + (_LANE // side * 4)[:, None]
    return (product[:, rows, (_LANE % side)[:, None]] + sums).astype(np.float32)
