"""Every example that we ship is run."""

import re
import shlex

import nbformat
import pytest
from helpers import ROOT, blobs, store
from nbclient import NotebookClient

import dkcode
from dkcode.cli.main import main
from dkcode.cli.options import make_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    if page.name in ("command-line.md", "clusters.md"):  # the page speaks of the reader's own store
        store("data.zarr", blobs())
        (tmp_path / "cluster_configs").symlink_to(ROOT / "cluster_configs")
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "__main__"})
    for command in re.findall(r"^\$ dkcode (.*)", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("Warning" in output.get("text", "") for output in outputs)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in (*dkcode.__all__, *dkcode.plot.__all__):
        assert re.search(rf"`{name}\b", reference)
    manual = (ROOT / "docs" / "command-line.md").read_text()
    commands = make_parser()._subparsers._group_actions[0].choices
    for name, command in commands.items():
        assert f"`{name} " in manual
        for action in command._actions[1:]:
            assert any(flag in manual for flag in action.option_strings or [""]), action
