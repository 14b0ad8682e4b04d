"""The manual is true: its ops page is current, and its samples run."""

import re
import runpy
import textwrap

import pytest
from fresh_python import REPOSITORY, python

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def samples(page):
    blocks = re.findall(
        r"^ *```python\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return "\n".join(map(textwrap.dedent, blocks))


def test_the_ops_page_is_current():
    writer = runpy.run_path(str(REPOSITORY / "docs" / "write_ops_page.py"))
    current = writer["PAGE"].read_text(encoding="utf-8") == writer["page"]()
    assert current, "run: python docs/write_ops_page.py"


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "samples.py").write_text(samples(page), encoding="utf-8")
    python("samples.py", cwd=tmp_path, TORCHINDUCTOR_AUTOGRAD_CACHE="0")  # As in `fresh_compiler`.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
