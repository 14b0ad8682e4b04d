"""The common Triton kernels, which are tuned for Hopper."""

import dispatch

from ..common import triton_implementations


def unsupported(device: dispatch.Device) -> str | None:
    return None if device.arch == "sm_90" else "needs an NVIDIA Hopper GPU (sm_90)"


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    return dispatch.Backend(
        name="nvidia", priority=100, ops=triton_implementations(), unsupported=unsupported
    )
