"""Loads vLLM's plugins as its processes do, then prints what each import of a replaced name resolves to."""

import ast
import importlib
import importlib.util
import inspect
import json
import multiprocessing
from pathlib import Path

import vllm
from vllm.plugins import load_general_plugins

from dispatch.integrations import vllm as adapters

FAMILIES = "minimax_m3", "step5", "qwen4_exp"


def imports():
    """Every `from ... import name` of the three families that has an adapter's name, in functions too."""
    root = Path(vllm.__file__).parent
    for file in sorted(file for family in FAMILIES for file in (root / "models" / family).rglob("*.py")):
        *package, stem = file.relative_to(root.parent).with_suffix("").parts
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                source = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(package)
                )
                # ROCm has MiniMax-M3 functions of its own, with other signatures.
                if alias.name in adapters.__all__ and ".minimax_m3.amd." not in source:
                    importer = ".".join(package if stem == "__init__" else [*package, stem])
                    yield (source if is_in_a_function(node, tree) else importer), alias.name


def is_in_a_function(node, tree):
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    return any(node in ast.walk(function) for function in functions)


def bare(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def survey():
    load_general_plugins()
    found = {}
    for module, name in imports():
        function, adapter = getattr(importlib.import_module(module), name), getattr(adapters, name)
        found[f"{module}:{name}"] = {
            "replaced": getattr(function, "adapter", None) is adapter,
            "same_signature": bare(inspect.unwrap(function)) == bare(adapter),
        }
    return found


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        in_a_worker = workers.apply_async(survey)
        print(json.dumps([survey(), in_a_worker.get()]))
