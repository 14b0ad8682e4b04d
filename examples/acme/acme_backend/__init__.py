"""The plugin. It is imported in every process that dispatches, so it imports no kernel."""

import dispatch


def unsupported(device: dispatch.Device) -> str | None:
    return None if device.type == "cpu" else "needs a CPU tensor"


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    return dispatch.Backend(
        name="acme",
        priority=50,
        unsupported=unsupported,
        ops={
            "index_topk_prefill": "acme_backend.topk:topk",
            "ple_gate": dispatch.Implementation("acme_backend.gate:gate", "acme_backend.gate:declines"),
        },
    )
