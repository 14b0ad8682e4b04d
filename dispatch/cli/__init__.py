"""The `dispatch` command. Each module here is a subcommand, with `add_arguments` and `run`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dispatch", description="Inspect, check and time the backends.")
    commands = parser.add_subparsers(dest="command", required=True)
    for _, name, _ in pkgutil.iter_modules(__path__):
        if name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        print(f"dispatch {arguments.command}: {error}", file=sys.stderr)
        return 2
