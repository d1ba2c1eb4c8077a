"""Give every system the fastest BLAS routines that this processor runs. Import this before NumPy.

An inherited OPENBLAS_CORETYPE can hold OpenBLAS to AVX2 while dkcode's own loops use AVX-512. With
none set, the older OpenBLAS in some peers' wheels does not know a new processor, and uses SSE.
"""

import os

from llvmlite.binding import get_host_cpu_features

#: OpenBLAS's name for its best routines, and the instructions that they need.
_CORE_TYPES = {
    "SkylakeX": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "Haswell": ("avx2", "fma"),
}

for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
for core_type, needs in _CORE_TYPES.items():
    if all(map(get_host_cpu_features().get, needs)):
        os.environ["OPENBLAS_CORETYPE"] = core_type
        break


def loaded():
    """Name the routines of each BLAS in this process, as the libraries themselves report them."""
    from threadpoolctl import threadpool_info

    found = (library for library in threadpool_info() if library["user_api"] == "blas")
    return ", ".join(sorted({each.get("architecture") or each["internal_api"] for each in found}))
