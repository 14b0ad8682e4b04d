"""LLVM's own instructions and intrinsics. A model takes the waves, the instruction and its operands."""

import operator

import numpy as np

from .formats import LDS, Fault, per_lane, signed, to_bytes

MODELS = {}


def model_of(instruction, models=MODELS):
    """An intrinsic's name ends in the types that it was declared for, so the longest known prefix wins."""
    name = instruction.operation
    while name and name not in models:
        name = name.rpartition(".")[0]
    if not name and models is MODELS:
        raise Fault(f"no model of {instruction.operation}: {instruction.text}")
    return models.get(name)


def models(*names, table=MODELS):
    return lambda model: table.update(dict.fromkeys(names, model)) or model


def _on_bits(function):
    return lambda waves, instruction, *values: function(*values)


def _on_signed(function):
    def model(waves, instruction, *values):
        result = function(*map(signed, values))
        return result if result.dtype == bool else result.view(values[0].dtype)

    return model


def on_floats(function):
    """Computes in float64, then rounds once. For sums, products and quotients that is exact."""

    def model(waves, instruction, *values):
        kinds = instruction.kinds
        result = function(*(k.numbers(v).astype(np.float64) for k, v in zip(kinds, values, strict=True)))
        return result if result.dtype == bool else (instruction.kind or kinds[0]).rounded(result)

    return model


def _bit_length(value):
    for shift in 1, 2, 4, 8, 16, 32:
        value = value | value >> shift
    return np.bitwise_count(value)


_ORDERS = {"eq": operator.eq, "gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_BITS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "shl": operator.lshift,
    "lshr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "freeze": lambda value: value,
    "select": lambda condition, yes, no: np.where(per_lane(condition, yes), yes, no),
    "icmp.eq": operator.eq,
    "icmp.ne": operator.ne,
    "llvm.umin": np.minimum,
    "llvm.umax": np.maximum,
    "llvm.usub.sat": lambda first, second: first - np.minimum(first, second),
    "llvm.ctpop": lambda value: np.bitwise_count(value).astype(value.dtype),
    "llvm.cttz": lambda value, _: np.bitwise_count(~value & value - 1).astype(value.dtype),
    "llvm.ctlz": lambda value, _: (8 * value.itemsize - _bit_length(value)).astype(value.dtype),
} | {f"icmp.u{name}": order for name, order in _ORDERS.items()}
_SIGNED = {
    "ashr": operator.rshift,
    "sdiv": lambda dividend, divisor: (dividend - np.fmod(dividend, divisor)) // divisor,
    "srem": np.fmod,
    "llvm.smin": np.minimum,
    "llvm.smax": np.maximum,
} | {f"icmp.s{name}": order for name, order in _ORDERS.items()}
_FLOATS = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fneg": operator.neg,
    "fpext": operator.pos,
    "fptrunc": operator.pos,
    "fcmp.uno": lambda first, second: np.isnan(first) | np.isnan(second),
    "fcmp.ord": lambda first, second: ~np.isnan(first) & ~np.isnan(second),
    "llvm.fabs": np.abs,
    "llvm.maxnum": np.fmax,
    "llvm.minnum": np.fmin,
    "llvm.maximum": np.maximum,
    "llvm.minimum": np.minimum,
    "llvm.ceil": np.ceil,
    "llvm.exp2": np.exp2,
    "llvm.sqrt": np.sqrt,
    "llvm.fma": lambda first, second, addend: first * second + addend,
}
for _name, _order in (_ORDERS | {"ne": lambda first, second: (first < second) | (first > second)}).items():
    _FLOATS[f"fcmp.o{_name}"] = _order
    _FLOATS[f"fcmp.u{_name}"] = lambda a, b, order=_order: order(a, b) | np.isnan(a) | np.isnan(b)
for _wrap, _functions in (_on_bits, _BITS), (_on_signed, _SIGNED), (on_floats, _FLOATS):
    MODELS.update({name: _wrap(function) for name, function in _functions.items()})


@models("zext", "inttoptr", "ptrtoint", "trunc")
def _resize(waves, instruction, value):
    return (value & 1 if instruction.kind.scalar == "i1" else value).astype(instruction.kind.dtype)


@models("sext")
def _extend_sign(waves, instruction, value):
    return signed(value).astype(instruction.kind.dtype)


@models("sitofp", "uitofp")
def _to_float(waves, instruction, value):
    return instruction.kind.rounded(signed(value) if instruction.operation == "sitofp" else value)


@models("fptosi", "fptoui")
def _to_integer(waves, instruction, value):
    return instruction.kinds[0].numbers(value).astype(np.int64).astype(instruction.kind.dtype)


@models("llvm.is.fpclass")
def _is_of_class(waves, instruction, value, classes):
    """Bits 0 and 1 are NaNs. Then come -inf, normal, subnormal and zero, and the positive ones in reverse."""
    size = np.abs(number := instruction.kinds[0].numbers(value))
    step = np.select([size == 0, size < np.finfo(size.dtype).tiny, size < np.inf], [0, 1, 2], 3)
    bit = np.select([np.isnan(size), np.signbit(number)], [1, 5 - step], 6 + step)
    return classes.item() >> bit & 1 == 1


@models("bitcast")
def _reinterpret(waves, instruction, value):
    data = np.packbits(value, 2, bitorder="little") if value.dtype == bool else to_bytes(value)
    kind = instruction.kind
    return kind.from_bytes(np.unpackbits(data, 2, bitorder="little") if kind.scalar == "i1" else data)


@models("extractelement", "extractvalue")
def _extract(waves, instruction, vector, place):
    return vector[..., place.item()]


@models("insertelement")
def _insert(waves, instruction, vector, element, place):
    return np.where(np.arange(vector.shape[2]) == place[..., None], element[..., None], vector)


@models("shufflevector")
def _shuffle(waves, instruction, first, second, places):
    return np.concatenate(np.broadcast_arrays(first, second), 2)[..., places[0, 0] % (2 * first.shape[2])]


@models("getelementptr")
def _offset(waves, instruction, pointer, index):
    return pointer + (signed(index).astype(np.int64) * instruction.kind.size).view(np.uint64)


@models("load")
def _load(waves, instruction, pointer):
    return waves.load(instruction.kinds[0].space, pointer, instruction.kind)


@models("store")
def _store(waves, instruction, value, pointer):
    waves.store(instruction.kinds[1].space, pointer, value)


@models("atomicrmw.add")
def _atomic_add(waves, instruction, pointer, value):
    if instruction.kinds[0].space != LDS:
        raise Fault("no model of atomics in global memory")
    return waves.add_in_lds(pointer, value)


@models("fence", "llvm.assume")
def ignore(waves, instruction, *operands):
    pass
