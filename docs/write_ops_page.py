"""Writes ops.md from the ops' declarations: `python docs/write_ops_page.py`."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import dispatch
from dispatch._declaration import Op
from dispatch._parameters import Parameter
from dispatch._registry import OPS
from dispatch.arguments import INT32_MAX
from dispatch.testing import tolerance_of

PAGE = Path(__file__).with_name("ops.md")
FAMILIES = {
    "minimax_m3": "MiniMax-M3 indexer",
    "context_parallel": "Context parallelism",
    "step5": "Step5 indexer",
    "ple": "Qwen4Exp PLE",
}
INTRODUCTION = """\
<!-- Written by write_ops_page.py, from the declarations in dispatch/ops. -->
# Ops

Call an op as `dispatch.op("name", ...)` or `dispatch.ops.name(...)`.

- In a shape, a name stands for the same size throughout the call, `_` is any size, `>= n` is a least
  size, and `...` is any shape. A dtype "as `x`" is that of argument `x`. Sizes have
  [limits](serving.md#limits).
- The last stride must be 1 and the others are free, unless a row says "any strides". A tensor that is
  written must not overlap itself. All tensors are on one device.
- A wrong argument raises `ValueError` before anything is written. So does one that requires grad, with
  grad mode on.
- Lengths, page ids, slots and positions are read on the device, and integers such as `max_seq_len` are
  upper bounds. A value out of range touches no memory outside the tensors, and a write to such a place is
  skipped.
- The tolerance is how far a backend may be from the reference. "Rounded" lets up to 2% of the computed
  cells differ, by about two steps of their format."""


def page() -> str:
    ops = [op for name, op in OPS.items() if name in dispatch.ops.__all__]
    ops.sort(key=lambda op: list(FAMILIES).index(op.call.__module__.rpartition(".")[2]))
    parts = [INTRODUCTION]
    for module in dict.fromkeys(op.call.__module__ for op in ops):
        family = [op for op in ops if op.call.__module__ == module]
        parts += [f"## {FAMILIES[module.rpartition('.')[2]]}", inspect.getdoc(sys.modules[module])]
        parts += [" · ".join(f"[`{op.name}`](#{op.name})" for op in family)]
        parts += [paragraph for op in family for paragraph in section(op)]
    return "\n\n".join(parts) + "\n"


def section(op: Op) -> Iterator[str]:
    bare = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
    yield f"### {op.name}"
    yield f"`{op.name}{inspect.Signature(bare)}`"
    yield inspect.getdoc(op.call)
    rows = [("Argument", "Type", "Notes"), ("---",) * 3, *map(row, op.parameters)]
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    if op.limits:
        yield f"Limits: {', '.join(f'`{limit.expression}` ≤ {limit.most}' for limit in op.limits)}."
    yield f"Tolerance: {tolerance_of(op.name).statement}."


def row(parameter: Parameter) -> tuple[str, str, str]:
    kind, notes = parameter.type.__name__, []
    if layout := parameter.layout:
        dtypes = [f"as `{d}`" if isinstance(d, str) else str(d).removeprefix("torch.") for d in layout.dtypes]
        kind = f"`[{layout.shape}]` {' or '.join(dtypes)}"
        notes += ["**written**"] * layout.written + ["any strides"] * layout.any_strides
    if bounds := parameter.bounds:
        notes.append(f"at least {bounds.low}" if bounds.high == INT32_MAX else str(bounds))
    if parameter.choices:
        notes.append(" or ".join(f"`{choice!r}`" for choice in parameter.choices))
    return f"`{parameter.name}`", kind, "; ".join(notes + ["may be None"] * parameter.optional)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
