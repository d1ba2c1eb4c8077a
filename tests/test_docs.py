"""Every example that we ship is run."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, blobs, store

from dkcode.cli.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    if page.name == "command-line.md":  # the page speaks of the reader's own store
        store("data.zarr", blobs())
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "__main__"})
    for command in re.findall(r"^\$ dkcode (.*)", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebooks_run(notebook, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cells = [c for c in json.loads(notebook.read_text())["cells"] if c["cell_type"] == "code"]
    exec("\n".join("".join(cell["source"]) for cell in cells), {})
    assert "loss" in capsys.readouterr().out


def test_the_laptop_config_takes_effect():
    code = (
        "from dkcode.data import progress, scheduler\n"
        "active = scheduler.active_scheduler()\n"
        "print(active.budget().client, active.threads, progress.Progress('').enabled)"
    )
    environment = os.environ | {"DASK_CONFIG": str(ROOT / "cluster_configs" / "laptop.yaml")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["4000000000", "4", "True"]
