import ast
import os
import re
import resource
import runpy
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import dkcode
from dkcode.backends.cpu import compiled

PACKAGE = Path(dkcode.__file__).parent
SCRIPT = """
import numpy as np, sys
from dkcode.backends.cpu.nearest import assign
rows = np.random.default_rng(0).normal(size=(200, 9)).astype(sys.argv[1])
found = assign(rows, np.ones(200), rows[:37]).labels
assert (found == ((rows[:, None] - rows[:37]) ** 2).sum(axis=2).argmin(axis=1)).all()
"""
MACHINE_CODE = """
import numpy as np
from dkcode.backends.cpu import compiled
from dkcode.backends.cpu import nearest
rows, loop = np.eye(9, dtype="f4"), compiled._entry(nearest._assign.__wrapped__)
out = np.full(9, -1, "i4"), np.empty(9), np.zeros(9), np.empty((9, 16))
loop(0, 9, out, rows, np.ones(9), tuple(nearest.Matcher(rows)._laid_out().screen), True)
print(loop.inspect_asm(loop.signatures[0]))
"""


@cache
def statements(path):
    return ast.parse(path.read_text(encoding="utf-8")).body


def module_file(package, name):
    stem = package.parent.joinpath(*name.split("."))
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.exists()), None)


def names(node, context):
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def globals_read(node):
    if not isinstance(node, ast.FunctionDef):
        return names(node, ast.Load)
    own = names(node, ast.Store) | {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)}
    return names(node, ast.Load) - own - {"in_parts"}  # which only cuts the calls


def origins(package, path, name):
    """Yield the (file, global) pairs that a global is made from. A whole module is named None."""
    for node in statements(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if module := module_file(package, parent + alias.name):
                    yield module, None
                elif parent and (module := module_file(package, node.module)):
                    yield module, alias.name
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            if name in (None, node.name):
                yield from ((path, used) for used in globals_read(node))
        elif name is None or name in names(node, ast.Store):
            yield from ((path, used) for used in globals_read(node))


def files_in_machine_code(package):
    """Follow the globals of every compiled function, through helpers, constants and imports."""
    found = {
        (path, node.name)
        for path in package.rglob("*.py")
        for statement in statements(path)
        for node in ast.walk(statement)
        if any(
            re.search("compiled|in_parts|jit", ast.unparse(d))
            for d in getattr(node, "decorator_list", ())
        )
    }
    new = found
    while new := {origin for each in new for origin in origins(package, *each)} - found:
        found |= new
    return {path for path, _ in found}


def test_the_cache_key_covers_all_that_compiled_functions_use():
    files = files_in_machine_code(PACKAGE)
    assert {"nearest.py", "row_loops.py", "simd.py"} <= {path.name for path in files}
    assert [path for path in files if not path.is_relative_to(compiled._SOURCES)] == []


@pytest.mark.parametrize(
    "lines",
    [
        "from dkcode.outside import SIZE",
        "from dkcode import outside\nSIZE = 2 * outside.SIZE",
        "import dkcode.outside\n@helper\ndef SIZE(): return dkcode.outside.SIZE",
    ],
)
def test_a_number_from_another_file_is_noticed(tmp_path, lines):
    (package := tmp_path / "dkcode").mkdir()
    (package / "outside.py").write_text("SIZE = 1")
    (package / "helpers.py").write_text(lines)
    (package / "loop.py").write_text("from dkcode.helpers import SIZE\n@compiled\ndef f(): SIZE")
    assert package / "outside.py" in files_in_machine_code(package)


def test_editing_a_helpers_file_changes_the_cache_key(tmp_path):
    def key():
        def loop(): ...

        runpy.run_path(str(copy / "cpu/compiled.py"))["compiled"](loop)
        return loop.__qualname__  # numba names its cache entries after this

    copy = shutil.copytree(PACKAGE / "backends", tmp_path / "backends")
    before = key()
    assert key() == before
    with (copy / "cpu/simd.py").open("a") as file:
        file.write("GROUP_ROWS = 4\n")
    assert key() != before


def start(dtype, **settings):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, dtype], env=os.environ | settings)


@pytest.mark.slow
def test_processes_that_compile_at_once_leave_a_sound_cache(tmp_path):
    # A generic processor also exercises vectors as narrow as those of Arm.
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    for _ in ("compile", "load"):
        processes = [start(dtype, **settings) for dtype in ("f4", "f8")]
        assert [process.wait() for process in processes] == [0, 0]
        assert len(list(tmp_path.rglob("*_assign_*.nbc"))) == 2


@pytest.mark.slow
def test_works_where_no_cache_can_be_written():
    only_an_unset_folder = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert start("f4", NUMBA_CACHE_DIR="", **only_an_unset_folder).wait() == 0


@pytest.mark.slow
def test_works_where_the_disk_is_full(tmp_path):
    def refuse_large_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, "f4"]
    subprocess.run(command, env=settings, preexec_fn=refuse_large_files, check=True)
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
def test_the_screen_compiles_to_vector_multiply_adds():
    """LLVM finds them by a pattern, and would silently be several times slower if it missed it."""
    code = subprocess.check_output([sys.executable, "-c", MACHINE_CODE], text=True)
    assert len(re.findall("pmaddwd|vpdpwssd|smlal", code)) >= 12
