"""Check every backend against the reference on this machine. The exit status is 1 on a mismatch."""

import argparse
import itertools
import json
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import Any

from .. import _registry

_STATUSES = "passed", "failed", "skipped"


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
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write every outcome as JSON (default: to stdout)",
    )


def run(arguments: argparse.Namespace) -> int:
    from .. import testing  # Late, so that the other commands do not load the cases.

    def say(line: str) -> None:
        print(line, file=sys.stderr if arguments.json == "-" else sys.stdout, flush=True)

    started, records = time.monotonic(), list[dict[str, Any]]()
    targets, refusals = testing.targets(arguments.backend, arguments.op, arguments.device)
    size = testing.Size[arguments.size.upper()] if arguments.size else None
    matrix = (cell for target in targets for cell in testing.cells(target, arguments.case, size))
    for target, cells in itertools.groupby(matrix, lambda cell: cell.target):
        row = []
        for cell in cells:
            outcome = cell.run()
            place = {"backend": target.backend, "device": str(target.device), "op": target.op}
            result = {"status": outcome.status, "error": outcome.error, "message": outcome.message}
            row.append(place | {"case": cell.case.name} | result)
            if outcome.status == "failed":
                say(f"FAILED {target.op}, case {cell.case.name}:\n{textwrap.indent(outcome.message, '    ')}")
                say(f"    rerun: dispatch check {cell.options}")
        worst = max(record["error"] or 0 for record in row)
        error = f"; worst error {worst:.1e}" if worst else ""
        say(f"{target.backend:<12} {target.device!s:<7} {target.op:<23} {_tally(row)}{error}")
        for reason, count in Counter(r["message"] for r in row if r["status"] == "skipped").items():
            say(f"    {count} skipped: {reason}")
        records += row

    problems = _problems(arguments, records, [t.op for t in targets if not testing.cases_of(t.op)])
    for line in [*(f"skipped {refusal}" for refusal in refusals), *(f"FAILED: {p}" for p in problems)]:
        say(line)
    say(f"{_tally(records)} in {time.monotonic() - started:.0f} s")
    ok = not problems and all(record["status"] != "failed" for record in records)
    if arguments.json:
        counts = {status: sum(record["status"] == status for record in records) for status in _STATUSES}
        _write_json(
            arguments.json,
            {"ok": ok, **counts, "problems": problems, "unsupported": refusals, "cases": records},
        )
    return 0 if ok else 1


def _problems(arguments: argparse.Namespace, records: list[dict[str, Any]], caseless: list[str]) -> list[str]:
    """The ways to fail with no mismatch: something that should have been checked was not."""
    checked = {record["backend"] for record in records if record["status"] != "skipped"}
    problems = [f"{op} has no parity cases" for op in dict.fromkeys(caseless)]
    problems += [f"no case ran on {backend}" for backend in arguments.backend if backend not in checked]
    for name in arguments.backend:
        unknown = set(_registry.find_backend(name).ops) - set(_registry.OPS)
        problems += [f"{name} offers {op!r}, which is no op" for op in sorted(unknown)]
    return problems or ([] if checked else ["no case ran"])


def _tally(records: list[dict[str, Any]]) -> str:
    counts = Counter(record["status"] for record in records)
    return ", ".join(
        f"{counts[status]} {status}" for status in _STATUSES if counts[status] or status == "passed"
    )


def _write_json(file: str, report: dict[str, Any]) -> None:
    text = json.dumps(report, indent=2)
    if file == "-":
        print(text)
    else:
        Path(file).write_text(text + "\n")
