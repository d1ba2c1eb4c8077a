import os
import re
import resource
import signal
import subprocess
import sys

import pytest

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
rows, loop = np.eye(9, dtype="f4"), compiled.helper(nearest._assign.__wrapped__)
loop(rows, np.ones(9), np.full(9, -1, "i4"), *nearest.Matcher(rows)._laid_out().screen)
print(loop.inspect_asm(loop.signatures[0]))
"""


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
