"""Reads the kernel of an LLVM module. It knows the syntax that FlyDSL and Triton print, and no more."""

import re
import struct
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from .formats import Fault, Type

_HINTS = re.compile(
    r";.*|#dbg_.*|, ![\w.]+ !\d+|,? align \d+| #\d+"
    r"|\b(?:range|captures|dereferenceable\w*|nofpclass|syncscope)\([^)]*\)"
    r"|(?<![\w.%@])(?:tail|nuw|nsw|nusw|exact|disjoint|nneg|samesign|inbounds|volatile|noundef|nonnull|inreg"
    r"|monotonic|noalias|readonly|writeonly|readnone|sideeffect|contract|afn|arcp|nnan|ninf|nsz|reassoc|fast)(?![\w.])"
)
_TOKEN = re.compile(r'"[^"]*"|[-+%@\w.]+|\S')
_LDS_ARRAY = re.compile(r"^(@\S+) = .*addrspace\(3\) global \[(\d+) x i8\]", re.MULTILINE)
_KERNEL = re.compile(r"^define .*amdgpu_kernel .*?@[\w.]+(\([^\n]*)\n(.*?)^}", re.MULTILINE | re.DOTALL)
_TYPE = re.compile(r"(i\d+|half|bfloat|float|double|ptr|{|< \d+ x)( |$)")
_JUNK = 0xA5
"""Every byte of `poison` and `undef`."""


@dataclass
class Instruction:
    text: str
    result: str | None
    operation: str
    """An opcode, with its predicate if it has one, or the name of the function that is called."""
    kind: Type | None = None
    """The type of the result, where the text gives it. For `getelementptr`, that of the element."""
    operands: list[str] = field(default_factory=list)
    kinds: list[Type] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


class Module:
    """Operands are names. That of a constant is its key in `constants`."""

    def __init__(self, text):
        self.constants, self._arrays, self.static_lds = {}, {}, 0
        for name, size in sorted(_LDS_ARRAY.findall(text), key=lambda array: array[1] == "0"):
            self._arrays[name] = self.static_lds  # The array of no size is the dynamic one, and comes last.
            self.static_lds += int(size)
        header, body = _KERNEL.search(text).groups()
        self._tokens = deque(_TOKEN.findall(_HINTS.sub("", header)))
        self.parameters = self._read_operands(Instruction(header, None, "define"), "(")
        label = f"%{sum(name[1:].isdigit() for name in self.parameters.operands)}"
        self.blocks = {}
        for line in re.sub(r"\[\n[^\]]*\]", lambda cases: " ".join(cases[0].split()), body).splitlines():
            if named := re.match(r"([\w.-]+):", line):
                label = f"%{named[1]}"
            elif line := _HINTS.sub("", line).strip():
                self.blocks.setdefault(label, []).append(self._instruction(line))

    def _instruction(self, line):
        self._tokens = tokens = deque(_TOKEN.findall(line))
        result = tokens.popleft() if line.startswith("%") else None
        self._accept("=")
        opcode = tokens.popleft()
        instruction = Instruction(line, result, opcode)
        if opcode in ("icmp", "fcmp", "atomicrmw"):
            instruction.operation += f".{tokens.popleft()}"
        elif opcode in ("load", "getelementptr", "call", "phi"):
            instruction.kind = self._type()
            self._accept(",")
        if opcode == "call":
            instruction.operation = tokens.popleft().removeprefix("@")
            if instruction.operation == "asm":
                raise Fault(f"no model of inline assembly: {line}")
            self._read_operands(instruction, "(")
        elif opcode == "phi":
            while self._accept("[") or (self._accept(",") and self._accept("[")):
                instruction.operands.append(self._operand(instruction.kind))
                _, label, _ = tokens.popleft(), tokens.popleft(), tokens.popleft()
                instruction.labels.append(label)
        elif opcode not in ("fence", "ret", "unreachable"):
            self._read_operands(instruction)
        return instruction

    def _read_operands(self, instruction, opening=None):
        self._accept(opening)
        while self._tokens and not self._accept(")"):
            if self._accept("to"):
                instruction.kind = self._type()
            elif self._accept("label"):
                instruction.labels.append(self._tokens.popleft())
            elif not any(map(self._accept, ",[]")):
                kind = self._operand_type(instruction)
                instruction.kinds.append(kind)
                instruction.operands.append(self._operand(kind))
        return instruction

    def _operand_type(self, instruction):
        """The second operand of `add` and its like shares the type of the first."""
        if _TYPE.match(" ".join(islice(self._tokens, 3))):
            return self._type()
        return Type("i32") if instruction.operation == "extractvalue" else instruction.kinds[-1]

    def _type(self):
        token = self._tokens.popleft()
        if token in ("<", "["):
            count, _, element, _ = self._next(), self._next(), self._type(), self._next()
            return element._replace(shape=(int(count),))
        if token == "{":  # Intrinsics return structs of one type, which serve as vectors.
            members = [self._type()]
            while self._next() == ",":
                members.append(self._type())
            return members[0]._replace(shape=(len(members),))
        if token == "ptr" and self._accept("addrspace"):
            _, space, _ = self._next(), self._next(), self._next()
            return Type("ptr", (2,) if space == "8" else (), int(space))  # A buffer is an address and a size.
        return Type(token)

    def _operand(self, kind):
        if self._tokens[0].startswith("%"):
            return self._next()
        name = f"constant {len(self.constants)}"
        self.constants[name] = np.broadcast_to(self._constant(kind), (1, 1, *kind.shape))
        return name

    def _constant(self, kind):
        token = self._next()
        if token in ("poison", "undef", "zeroinitializer", "null", "false"):
            junk = token in ("poison", "undef") and kind.scalar != "i1"
            return np.full(kind.dtype.itemsize, _JUNK * junk, np.uint8).view(kind.dtype)[0]
        if token == "<":
            elements = [self._constant(self._type())]
            while self._next() == ",":
                elements.append(self._constant(self._type()))
            return np.array(elements)
        if token in ("splat", "ptrtoint", "getelementptr"):
            return self._expression(token).astype(kind.dtype)
        if kind.scalar in ("half", "bfloat", "float", "double"):
            if self._accept("("):  # The payload of a NaN.
                self._next(), self._next()
            return _float(token, kind)
        number = 1 if token == "true" else self._arrays[token] if token in self._arrays else int(token)
        return np.array(number % 2**64, np.uint64).astype(kind.dtype)

    def _expression(self, operation):
        self._next()
        if operation == "getelementptr":
            element, _, base, _ = self._type(), self._next(), self._constant(self._type()), self._next()
            value = np.array(int(base) + int(self._constant(self._type())) * element.size)
        else:
            value = self._constant(self._type())
        while self._next() != ")":
            pass
        return value

    def _next(self):
        return self._tokens.popleft()

    def _accept(self, token):
        return bool(self._tokens) and self._tokens[0] == token and bool(self._next())


def _float(token, kind):
    if own_bits := re.fullmatch(r"(?:0x[HR]|f0x)(\w+)", token):
        return np.array(int(own_bits[1], 16), f"u{kind.dtype.itemsize}").view(kind.dtype)
    if token.startswith("0x"):
        return kind.rounded(np.array(struct.unpack(">d", bytes.fromhex(token[2:].zfill(16)))))[0]
    return kind.rounded(np.array([float(token.replace("qnan", "nan"))]))[0]
