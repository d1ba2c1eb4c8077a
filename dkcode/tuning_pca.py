"""Numbers of PCA."""

# --- PCA
PCA_NARROW_WIDTH = 2048  # up to here the d × d matrix is cheap, and is kept for `partial_fit`
# From this width products take most of the time, so float32 ones are tried; if K leaves this many
# columns for each component, and their rounding stays under this share of each eigenvalue.
FLOAT32_WIDTH, FLOAT32_COLUMNS_A_COMPONENT, FLOAT32_ROUNDING = 256, 4, 1e-5
# Krylov probes with this many vectors beyond K, and restarts at a basis this many probes wide.
EXTRA_PROBES, BASIS_PROBES = 10, 6
# From this size, with this many columns for each pair, it matches LAPACK even on a flat spectrum.
LANCZOS_SIZE, LANCZOS_COLUMNS_A_PAIR = 700, 14
# A restart keeps this many pairs beyond those wanted, as near rivals would slow the last ones.
LANCZOS_SPARE = 16
# A panel has at least this many multiply-adds, to dwarf waking a thread; and more panels than this
# would only add calls.
PANEL_WORK, MOST_PANELS = 2**22, 16
# One call of LAPACK is as fast below this size, or for under this share of the eigenpairs.
TRIDIAGONAL_SIZE, TRIDIAGONAL_SHARE = 512, 0.1
# Reflections are applied this many at once, to this many vectors: fewer make slow products.
REFLECTIONS, REFLECTED_VECTORS = 128, 200
MOMENTS_OVERHEAD = 32  # centring an entry costs as much as this many columns of the product
KRYLOV_PASSES = 100  # at most, where `max_iter` is a share of the blocks
# For a fraction of the variance, K is not known. Krylov starts with the first of these; is costed
# as if it ended with the second; and makes room for the largest of the rest that fits.
FIRST_COMPONENTS, LIKELY_COMPONENTS = 32, 256
COMPONENT_LIMITS = (2048, 1024, 512, 256, 128, 64, 32)


def is_scatter_cheaper(n_rows: int, width: int, entries: int, n_probes: int, sparse: bool) -> bool:
    """Than Krylov's dozen passes, whose reads are each worth 300 multiply-adds an entry."""
    effort = 8 if sparse else 1  # of a product, for each entry
    krylov = 12 * (n_rows * entries * (2 * effort * n_probes + 300) + 50 * width * n_probes**2)
    return n_rows * (effort * entries) ** 2 / 2 + 5 * width**3 <= krylov
