"""The `--json` option."""

import argparse
import json
from pathlib import Path

STDOUT = "-"


def add_json_option(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--json", nargs="?", const=STDOUT, metavar="FILE", help=f"write {what} as JSON (default: to stdout)"
    )


def write_json(file: str, report: object) -> None:
    text = json.dumps(report, indent=2)
    if file == STDOUT:
        print(text)
    else:
        Path(file).write_text(text + "\n")
