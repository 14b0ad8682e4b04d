"""Switches in the environment."""

import os


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def debugging() -> bool:
    return is_set("DISPATCH_DEBUG")
