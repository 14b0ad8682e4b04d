"""Runs the LLVM IR of an AMD kernel on the CPU, with NumPy. The lanes of a wave move in lockstep.

It raises `Fault` on what it has no model of, on a memory access outside the launch's tensors, on an LDS race
between waves, and on a barrier or a matrix product that only some of its threads reach. It does not check
code generation, the rounding of matrix products and approximate functions, races between workgroups, or
speed.

    formats       LLVM's types, and number formats
    parser        from IR text to blocks of instructions
    machine       the order in which waves run those blocks
    memory        global memory and LDS
    instructions  LLVM's own instructions and intrinsics
    amdgcn        AMD's intrinsics
"""

from .formats import Fault
from .machine import Kernel
from .memory import GlobalMemory

__all__ = ["Fault", "GlobalMemory", "Kernel"]
