"""The example backend, installed as a vendor would install it, and the pages that a vendor reads."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.core.fresh_python import REPOSITORY, pip_install

EXAMPLE = REPOSITORY / "examples" / "acme"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because a build litters its folder."""
    return shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "acme")


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    pip_install(source, target)
    return target


def run(command, site, cwd):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    finished = subprocess.run(
        [sys.executable, "-m", *command.split()],
        env=os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return finished.returncode, finished.stdout


def code_blocks(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / "docs" / page).read_text(), re.S | re.M)
    assert blocks
    return blocks


def test_the_example_passes(site, tmp_path):
    status, output = run("dispatch check --backend acme", site, tmp_path)
    assert status == 0, output
    assert re.search(r"index_topk_prefill +\d+ passed\n", output)
    assert re.search(r"ple_gate +\d+ passed, \d+ skipped", output)
    assert "needs bf16 activations" in output


def test_a_slightly_wrong_backend_exits_with_1(site, tmp_path):
    """Without one of its roundings, each cell of the gate is still within a step or two."""
    module = shutil.copytree(site, tmp_path / "site") / "acme_backend" / "gate.py"
    module.write_text(
        module.read_text().replace("to_bf16(1 / (1 + np.exp(-logit)))", "1 / (1 + np.exp(-logit))")
    )
    status, output = run("dispatch check --backend acme", tmp_path / "site", tmp_path)
    assert status == 1, output
    assert "each is close" in output
    assert "rerun: dispatch check --backend acme --device cpu --op ple_gate --case" in output


def test_an_outside_pytest_suite_gets_the_matrix(site, source):
    status, output = run("pytest -q --op index_topk_prefill --case k?", site, source / "tests")
    assert status == 0, output
    assert "3 passed" in output


def test_a_pytest_run_that_skips_everything_fails(site, source):
    status, output = run("pytest -q -rs --op ple_gate --case *fp16*", site, source / "tests")
    assert status == 1, output
    assert "needs bf16 activations" in output
    assert "nothing was checked" in output


@pytest.mark.parametrize("language", ["python", "toml"])
def test_the_vendor_page_shows_the_example_as_it_is(language):
    files = [file.read_text() for file in EXAMPLE.rglob("*") if file.suffix in (".py", ".toml")]
    for block in code_blocks("writing-a-backend.md", language):
        assert any(block in text for text in files), block
