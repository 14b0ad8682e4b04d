"""Changes a module's function for all its callers, whether they have imported it yet or not."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def exists(name: str) -> bool:
    """Imports nothing, where `find_spec` would import the packages above the module."""
    package, *below = name.split(".")
    spec = importlib.util.find_spec(package)
    for part in below:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(f"{spec.name}.{part}", list(folders)) if spec and folders else None
    return spec is not None


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` now if the module is loaded, or else before its first importer gets it."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, hook))


def rebind(package: str, old: object, new: object) -> None:
    """In every loaded module of the package, under any name that it was imported by."""
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]:
        names = vars(module)
        names.update({name: new for name, value in names.items() if value is old})


class _Watcher:
    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self.name, self.hook = name, hook

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                execute(module)
                self.hook(module)

            spec.loader.exec_module = execute_then_hook  # type: ignore[method-assign]
        return spec
