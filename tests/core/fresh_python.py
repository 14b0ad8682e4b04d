"""For what can be seen only once in a process: imports, the environment, the first call."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"


def python(*arguments, path=(), cwd=None, **environment):
    """Run Python, which must succeed. It can import `small_calls` and what is in the folders of `path`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DISPATCH_")}
    folders = os.pathsep.join(map(str, filter(None, [*path, HERE, os.environ.get("PYTHONPATH")])))
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | environment | {"PYTHONPATH": folders},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def pip_install(source, target):
    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", target, source)
