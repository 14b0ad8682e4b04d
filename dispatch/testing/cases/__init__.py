"""The named cases of the built-in ops. Each module holds a builder of calls, then its table of cases."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
