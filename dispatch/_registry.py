"""Finds the installed backends through pluggy. Nothing here is on the call path."""

import importlib.metadata
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pluggy

from ._backend import Backend
from ._errors import PLUGIN_FAULTS, DispatchWarning, describe_error, unknown_name

if TYPE_CHECKING:
    from ._declaration import Op

ENTRY_POINT_GROUP = "dispatch.backends"
DISTRIBUTION = "kernel-dispatch"
REFERENCE = "reference"

hookspec = pluggy.HookspecMarker("dispatch")
hookimpl = pluggy.HookimplMarker("dispatch")


class Hooks:
    @hookspec
    def dispatch_backend(self) -> Backend | None:
        """Return the plugin's backend, or None to offer nothing on this machine."""


@dataclass
class Plugins:
    waiting: list[importlib.metadata.EntryPoint]
    """Not loaded yet."""
    backends: dict[str, Backend] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """What went wrong, by entry point."""

    def add(self, backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"expected a dispatch.Backend, got {backend!r}")
        if backend.name in self.backends:
            raise ValueError(f"the backend name {backend.name!r} is taken")
        self.backends[backend.name] = backend


OPS: dict[str, "Op"] = {}
"""Every declared op, by name."""

# Re-entrant, because a plugin may call the library while it is being imported.
lock = threading.RLock()
_plugins: Plugins | None = None


def plugins() -> Plugins:
    """The installed plugins, loaded on first use."""
    global _plugins
    with lock:
        if _plugins is None:
            entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
            _plugins = Plugins(waiting=sorted(entries, key=_load_order))
        if _plugins.waiting:
            for source in _load_waiting(_plugins):
                warnings.warn(f"plugin {source}: {_plugins.faults[source]}", DispatchWarning, stacklevel=2)
        return _plugins


def backends() -> list[Backend]:
    """Every backend that loaded, highest priority first."""
    with lock:
        return sorted(plugins().backends.values(), key=lambda backend: (-backend.priority, backend.name))


def find_backend(name: str) -> Backend:
    found = plugins()
    if name not in found.backends:
        faults = "".join(f"\nplugin {source}: {fault}" for source, fault in found.faults.items())
        raise ValueError(unknown_name("backend", name, found.backends) + faults)
    return found.backends[name]


def find_op(name: str) -> "Op":
    if name not in OPS:
        plugins()  # Importing a plugin may declare it.
        if name not in OPS:
            raise ValueError(unknown_name("op", name, OPS))
    return OPS[name]


def forget_routes() -> None:
    for op in OPS.values():
        op.routes.clear()


def _load_waiting(found: Plugins) -> list[str]:
    """Returns the entry points that have a fault."""
    offers: dict[str, list[Backend]] = {}
    # One at a time: pluggy's own loader and hook call stop at the first plugin that raises.
    while entry := next((entry for entry in found.waiting if not _is_being_imported(entry)), None):
        found.waiting.remove(entry)
        source = f"{entry.name} ({entry.value})"
        offers[source] = []
        try:
            for backend in _offered_backends(entry.load()):
                found.add(backend)
                offers[source].append(backend)
        except PLUGIN_FAULTS as error:
            found.faults[source] = f"not loaded: {describe_error(error)}"
        except KeyboardInterrupt:
            found.waiting.insert(0, entry)
            raise
        forget_routes()
    for source, offered in offers.items():
        if unknown := [op for backend in offered for op in backend.ops if op not in OPS]:
            found.faults[source] = "; ".join(f"ignoring {unknown_name('op', op, OPS)}" for op in unknown)
    return [source for source in offers if source in found.faults]


def _is_being_imported(entry: importlib.metadata.EntryPoint) -> bool:
    """Then it is calling the library from its module's body, and its hook may not exist yet."""
    module = sys.modules.get(entry.value.partition(":")[0].strip())
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def _load_order(entry: importlib.metadata.EntryPoint) -> tuple[bool, str, str]:
    """Our own entry points first, so that a name clash cannot displace the reference."""
    return entry.dist is None or entry.dist.name != DISTRIBUTION, entry.name, entry.value


def _offered_backends(plugin: object) -> list[Backend]:
    manager = pluggy.PluginManager("dispatch")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    if not manager.hook.dispatch_backend.get_hookimpls():
        raise LookupError("it has no `dispatch_backend` function marked with @dispatch.hookimpl")
    return list(manager.hook.dispatch_backend())
