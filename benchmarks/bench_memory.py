"""Peak memory of the command line on stores larger than its limit."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import print_table
from workloads import CACHE, patch_store

_SIZES = {"kmeans": 256, "pca": 16, "nmf": 16, "sparse": 16}
# A child's peak starts at its parent's size, so it is measured from a small go-between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "dkcode", *sys.argv[1:]], check=True)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def memory(n_rounds, schemes=tuple(_SIZES)):
    rows = []
    for scheme in schemes:
        for gigabytes in (1, 10) if n_rounds > 1 else (1,):
            data = patch_store(gigabytes)
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                model, k = Path(folder) / "model.npz", _SIZES[scheme]
                fit, fit_peak = run_command("fit", scheme, data, "-k", k, "-o", model)
                encode, encode_peak = run_command(
                    "encode", model, data, "-o", Path(folder) / "codes"
                )
            facts = [fit["passes"], fit["seconds"], fit_peak, encode["seconds"], encode_peak]
            rows.append([f"{scheme}, K = {k}", f"{gigabytes} GB", *facts])
    header = ["scheme", "data", "passes", "fit, s", "fit, MB", "encode, s", "encode, MB"]
    print_table("Peak resident memory with `--memory-limit 1GB`", header, rows)


def run_command(*arguments, limit="1GB"):
    command = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    command += ["--memory-limit", limit, "--json"]
    facts, peak = subprocess.check_output(
        command, text=True, stderr=subprocess.DEVNULL
    ).splitlines()
    return json.loads(facts), round(int(peak) / 1e6)
