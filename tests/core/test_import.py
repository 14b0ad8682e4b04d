"""Importing the library is safe before a `fork`, and the CPU path needs no GPU package."""

from fresh_python import python

SCRIPT = """
import sys, torch

def probed(*_, **__):
    raise AssertionError("the GPU was probed")

for name in (
    "init", "_lazy_init", "is_available", "device_count", "current_device", "get_device_properties",
    "get_device_capability",
):
    setattr(torch.cuda, name, probed)
torch.accelerator.is_available = torch.accelerator.device_count = probed

def loaded(*packages):
    print(sorted(name for name in packages if name in sys.modules))

import dispatch
loaded("triton", "flydsl", "aiter", "dispatch_backends", "dispatch.testing", "dispatch.bench")

from small_calls import OPS, arguments
for op in OPS:
    dispatch.op(op, **arguments(op))
loaded("triton", "flydsl", "aiter", "torch._dynamo", "pytest", "hypothesis")
"""


def test_neither_the_import_nor_a_cpu_call_touches_a_gpu_or_its_packages():
    finished = python("-c", SCRIPT)
    assert finished.stdout.splitlines() == ["[]", "[]"]
    assert "Warning" not in finished.stderr
