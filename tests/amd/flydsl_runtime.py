"""Gives FlyDSL a linker and a HIP runtime, so that it builds real code objects and launches their IR here.

The hooks are private to FlyDSL, which is why the tests pin its version.
"""

import contextlib
import ctypes
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

from dispatch_backends.amd.fly import launch
from flydsl._mlir import ir
from flydsl.compiler import jit_executor, jit_function

_LINKER = """\
import sys
from triton._C.libtriton import amd
output = sys.argv.index("-o")
amd.link_hsaco(sys.argv[output - 1], sys.argv[output + 1])
"""
_run_passes = functools.partial(jit_function._run_pipeline, verifier=True, print_after_all=False)
_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64


@functools.cache
def _toolkit():
    """All that FlyDSL needs of ROCm is `ld.lld`, and Triton has that inside it."""
    folder = tempfile.TemporaryDirectory(prefix="rocm")
    linker = Path(folder.name, "llvm", "bin", "ld.lld")
    linker.parent.mkdir(parents=True)
    linker.write_text(f"#!{sys.executable}\n{_LINKER}")
    linker.chmod(0o755)
    return folder


class Build:
    """A kernel that FlyDSL has compiled."""

    def __init__(self, module, passes):
        _run_passes(module, passes[:-1])
        self.ir = jit_function._extract_llvm_ir(module)
        self._lowered, self._last_pass = str(module), passes[-1]
        _run_passes(module, passes[-1:])

    @functools.cached_property
    def isa(self):
        with jit_function._create_mlir_context():
            module = ir.Module.parse(self._lowered)
            _run_passes(module, [self._last_pass.replace("format=fatbin", "format=isa")])
            return jit_function._extract_isa_text(str(module))


class Runtime:
    """Hands each launch to `card`. `builds` holds all that was compiled, and a module is a place in it."""

    def __init__(self, card):
        self._card, self.builds, self.launched, self._errors = card, [], None, []
        launch_types = _WORD, *[_WORD] * 6, ctypes.c_int32, _POINTER, ctypes.POINTER(_POINTER)
        self._symbols = {
            "mgpuModuleLoad": ctypes.CFUNCTYPE(_WORD)(lambda: len(self.builds) - 1),
            "mgpuModuleGetFunction": ctypes.CFUNCTYPE(_WORD, _WORD)(lambda module: module),
            "mgpuLaunchKernel": ctypes.CFUNCTYPE(None, *launch_types)(self._launch),
            "mgpuModuleUnload": ctypes.CDLL(None).getpid,  # It may be called after Python has shut down.
        }

    @contextlib.contextmanager
    def installed(self):
        with (
            launch._environment(ROCM_PATH=_toolkit().name),
            mock.patch.object(launch, "_load_hip_runtime", lambda: None),
            mock.patch.object(jit_function, "_run_pipeline", self._build),
            mock.patch.multiple(jit_executor, ExecutionEngine=self._engine, _resolve_runtime_libs=list),
        ):
            yield
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def _build(self, module, passes, **options):
        assert self._card.is_current, "a kernel was loaded onto another card"
        self.builds.append(Build(module, passes))

    def _engine(self, *args, create=jit_executor.ExecutionEngine, **kwargs):
        engine = create(*args, **kwargs)
        for name, function in self._symbols.items():
            engine.raw_register_runtime(name, ctypes.cast(function, _POINTER))
        return engine

    def _launch(self, function, x, y, z, threads, _y, _z, lds, stream, parameters):
        try:
            self.launched = self.builds[function]
            kernel = self._card.kernel(self.launched.ir)
            kinds = kernel.module.parameters.kinds
            arguments = [ctypes.string_at(parameters[place], kind.size) for place, kind in enumerate(kinds)]
            self._card.launch(kernel, (x, y, z), threads, arguments, lds, stream)
        except BaseException as error:  # It cannot pass through FlyDSL's compiled host code.
            self._errors.append(error)
