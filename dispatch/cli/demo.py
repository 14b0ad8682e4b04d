"""Prefill and decode through all three model families, and check and time each op."""

import argparse
import statistics
import textwrap
from typing import TYPE_CHECKING

from .._device import describe, find_device
from .._registry import REFERENCE
from .._table import format_table

if TYPE_CHECKING:
    from ..demo import Record

_HEADER = "phase", "op", "backend", "calls", "median µs", "against the reference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")


def run(arguments: argparse.Namespace) -> int:
    from .. import demo  # Late, so that the other commands do not load the parity kit.

    device = find_device(arguments.device)
    print(
        f"Serving {len(demo.PROMPT_TOKENS)} requests on {describe(device)}, with shuffled pages.\n"
        f"Their prompts have {min(demo.PROMPT_TOKENS)} to {max(demo.PROMPT_TOKENS)} tokens. The cached "
        f"prefixes are stored, the rest is prefilled, and {demo.DECODE_STEPS} tokens are decoded."
    )
    agreements = []
    for title, serve in demo.FAMILIES.items():
        print(f"\n{title}", flush=True)
        engine = demo.Engine(device)
        serve(engine)
        rows = [[*key, *_summary(records)] for key, records in engine.records.items()]
        print(textwrap.indent(format_table(_HEADER, rows), "  "))
        agreements += [record.agreement for records in engine.records.values() for record in records]

    wrong = sum(not agreement.ok for agreement in agreements)
    print(f"\n{len(agreements) - wrong} of {len(agreements)} calls agree with the reference.")
    if all(agreement.backend == REFERENCE for agreement in agreements):
        print("Every call ran on the reference itself. `dispatch info` says why no other backend took them.")
    print("A time is that of one eager call, host work included. `dispatch bench` times the kernels.")
    return 1 if wrong else 0


def _summary(records: list["Record"]) -> list[str]:
    agreements = [record.agreement for record in records]
    worst = max(agreements, key=lambda agreement: (not agreement.ok, agreement.error))
    return [
        ", ".join(sorted({agreement.backend for agreement in agreements})),
        str(len(records)),
        f"{statistics.median(record.seconds for record in records) * 1e6:,.0f}",
        str(worst) if worst.ok else f"WRONG: {worst}",
    ]
