"""Check every backend against the reference on this machine. The exit status is 1 on a mismatch."""

import argparse
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _registry
from ._json import STDOUT, add_json_option, write_json

if TYPE_CHECKING:
    from ..testing import Cell

_STATUSES = "passed", "failed", "skipped"

Record = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, example in ("backend", "nvidia"), ("op", "ple_gate"), ("device", "cuda"), ("case", "'nvfp4*'"):
        parser.add_argument(
            f"--{name}",
            action="append",
            default=[],
            help=f"only this {name}, such as {example}; may be repeated",
        )
    parser.add_argument(
        "--size",
        choices=["small", "medium", "production"],
        help="the largest cases to run (default: medium on a CPU, production elsewhere)",
    )
    add_json_option(parser, "every outcome")


def run(arguments: argparse.Namespace) -> int:
    from .. import testing  # Late, so that the other commands do not load the cases.

    say = partial(print, file=sys.stderr if arguments.json == STDOUT else sys.stdout, flush=True)
    started, records = time.monotonic(), list[Record]()
    size = testing.Size[arguments.size.upper()] if arguments.size else None
    targets, unchecked = testing.targets(arguments.backend, arguments.op, arguments.device)
    for target in targets:
        if not testing.cases_of(target.op):
            unchecked.append(f"{target.op} of {target.backend} on {target.device}: it has no parity cases")
        if row := _run_cells(testing.cells(target, arguments.case, size), say):
            _summarise(row, say)
            records += row

    problems = _problems(arguments, records)
    for line in [*(f"skipped {reason}" for reason in unchecked), *(f"FAILED: {p}" for p in problems)]:
        say(line)
    say(f"{_tally(records)} in {time.monotonic() - started:.0f} s")
    counts = _counts(records)
    ok = not problems and not counts["failed"]
    if arguments.json:
        report = {"ok": ok, **counts, "problems": problems, "unchecked": unchecked, "cases": records}
        write_json(arguments.json, report)
    return 0 if ok else 1


def _run_cells(cells: Iterable["Cell"], say: Callable[[str], None]) -> list[Record]:
    records = []
    for cell in cells:
        target, outcome, rerun = cell.target, cell.run(), f"dispatch check {cell.options}"
        place = {"backend": target.backend, "device": str(target.device), "op": target.op}
        result = {"status": outcome.status, "error": outcome.error, "message": outcome.message}
        records.append({**place, "case": cell.case.name, **result, "rerun": rerun})
        if outcome.status == "failed":
            say(f"FAILED {target.op}, case {cell.case.name}:")
            say(textwrap.indent(f"{outcome.message}\nrerun: {rerun}", "    "))
    return records


def _summarise(row: list[Record], say: Callable[[str], None]) -> None:
    worst = max(record["error"] or 0 for record in row)
    error = f"; worst error {worst:.1e}" if worst else ""
    say("{backend:<12} {device:<7} {op:<23} ".format(**row[0]) + _tally(row) + error)
    for reason, count in Counter(r["message"] for r in row if r["status"] == "skipped").items():
        say(f"    {count} skipped: {reason}")


def _problems(arguments: argparse.Namespace, records: list[Record]) -> list[str]:
    """The ways to fail with no mismatch: something that should have been checked was not."""
    ran = [record for record in records if record["status"] != "skipped"]
    problems = [
        f"no case ran for the {kind} {name}"
        for kind in ("backend", "op")
        for name in getattr(arguments, kind)
        if all(record[kind] != name for record in ran)
    ]
    for name in arguments.backend:
        unknown = set(_registry.find_backend(name).ops) - set(_registry.OPS)
        problems += [f"{name} offers {op!r}, which is no op" for op in sorted(unknown)]
    return problems or ([] if ran else ["no case ran"])


def _counts(records: list[Record]) -> dict[str, int]:
    return {status: sum(record["status"] == status for record in records) for status in _STATUSES}


def _tally(records: list[Record]) -> str:
    return ", ".join(f"{n} {status}" for status, n in _counts(records).items() if n or status == "passed")
