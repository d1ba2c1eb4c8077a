"""Tests change dkcode only through tuning.py, and all of tuning.py has an effect."""

import ast
import re

import pytest
from helpers import ROOT

from dkcode import tuning

PATCHERS = {"setattr", "delattr", "setitem", "patch", "object"}  # the last is mock.patch.object
IN_A_SCRIPT = re.compile(r"^ *dkcode\.(?!tuning\.\w+ =)[\w.]+ = ", re.MULTILINE)


def patches_in(text):
    """The numbers of the lines that replace a name of dkcode, or of something imported from it."""
    nodes, ours = list(ast.walk(ast.parse(text))), {"dkcode"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            ours |= {a.asname or a.name for a in node.names if "dkcode" in (module or a.name)}

    def is_ours(node):
        return ast.unparse(node).strip("'").split(".")[0] in ours

    def is_patch(node):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [target, *_]):
                return name in PATCHERS and is_ours(target)
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                return is_ours(node)
            case ast.Constant(str(script)):
                return IN_A_SCRIPT.search(script)

    return [node.lineno for node in nodes if is_patch(node)]


@pytest.mark.parametrize(
    "text",
    [
        "monkeypatch.setattr('dkcode.tuning.BLOCK_BYTES', 1)",
        "from dkcode import PCA; patch.setattr(PCA, 'fit', None)",
        "import dkcode.tuning as numbers; numbers.BLOCK_BYTES = 1",
        "mock.patch.object(dkcode.PCA, 'fit')",
        "script = 'dkcode.PCA.fit = None'",
    ],
)
def test_a_patch_is_noticed(text):
    assert patches_in(text)


def test_no_test_patches_dkcode():
    """Use the `tune` fixture, or a subclass, a store or a dask callback as a user would."""
    files = sorted(set((ROOT / "tests").glob("*.py")) - {ROOT / "tests" / "conftest.py"})
    assert [f"{path.name}:{line}" for path in files for line in patches_in(path.read_text())] == []


def test_every_tuning_name_is_used():
    source = "".join(path.read_text() for path in (ROOT / "dkcode").rglob("*.py"))
    used, defined = set(re.findall(r"\btuning\.(\w+)", source)), set()
    for node in ast.walk(ast.parse((ROOT / "dkcode" / "tuning.py").read_text())):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and node.id in vars(tuning):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.id)
    assert defined - used == set()
    # An imported name would keep its value when a test changes it.
    assert "from dkcode.tuning import" not in source
