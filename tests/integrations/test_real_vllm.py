"""The plugin inside the real vLLM 0.33.0, on a CPU. docs/vllm.md has the command."""

import json
from pathlib import Path

import pytest

from dispatch.integrations import vllm as adapters
from tests.core.fresh_python import python

pytestmark = pytest.mark.vllm
NAMES = set(adapters.__all__) - {"register"}


def survey(**environment):
    """The log, and the call sites in the main process and in a worker."""
    # With no GPU in sight vLLM stubs Triton out, and Step5 fails to import, unless the GPUs are hidden.
    finished = python(Path(__file__).with_name("inside_vllm.py"), CUDA_VISIBLE_DEVICES="", **environment)
    return finished.stdout + finished.stderr, json.loads(finished.stdout.splitlines()[-1])


def test_every_call_site_gets_an_adapter_of_the_same_signature():
    log, processes = survey(DISPATCH_VLLM="1")
    for sites in processes:
        assert {site.partition(":")[2] for site in sites} == NAMES
        assert [site for site, found in sites.items() if not all(found.values())] == []
    lines = [line for line in log.splitlines() if "kernel-dispatch" in line]
    assert len(lines) == len(processes) and all(name in line for line in lines for name in NAMES)


def test_without_the_variable_nothing_changes():
    log, processes = survey()
    assert all(sites and not any(found["replaced"] for found in sites.values()) for sites in processes)
    assert "kernel-dispatch" not in log
