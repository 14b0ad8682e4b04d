"""The project as pip installs it, run away from the checkout."""

import shutil
import subprocess
import zipfile

import pytest
from fresh_python import OFFLINE, REPOSITORY, pip_install, python
from small_calls import OPS

PACKAGES = {"dispatch": "dispatch", "backends": "dispatch_backends"}


@pytest.fixture
def source(tmp_path):
    """A copy, because setuptools builds in the source folder."""
    copy = tmp_path / "source"
    for folder in PACKAGES:
        shutil.copytree(REPOSITORY / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for pattern in "pyproject.toml", "README.md", "LICENSE*", ".gitignore":
        for file in REPOSITORY.glob(pattern):
            shutil.copy(file, copy)
    return copy


def install(requirement, source, site):
    pip_install(requirement, site)
    for folder, package in PACKAGES.items():
        assert files(site / package) == files(source / folder)


def files(folder):
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()}


def test_a_wheel_holds_every_file_and_its_command_runs(source, tmp_path):
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == set(PACKAGES.values())
    site = tmp_path / "site"
    install(wheel, source, site)
    assert_demo_runs(site / "bin" / "dispatch", site=site, cwd=tmp_path)


def test_a_git_url_installs_and_runs_beside_a_backends_module(source, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message", "Everything"]:
        subprocess.run(["git", *identity, *command], cwd=source, check=True, capture_output=True)
    site = tmp_path / "site"
    install(f"git+{source.as_uri()}", source, site)
    (tmp_path / "backends.py").write_text("raise ImportError('this module is not the library')")
    assert_demo_runs("-m", "dispatch", site=site, cwd=tmp_path)


def assert_demo_runs(*command, site, cwd):
    demo = python("-v", *command, "demo", path=[site], cwd=cwd)
    assert all(op in demo.stdout for op in OPS)
    assert str(site / "dispatch_backends" / "reference") in demo.stderr
    assert not any(str(REPOSITORY / folder) in demo.stderr for folder in PACKAGES)
