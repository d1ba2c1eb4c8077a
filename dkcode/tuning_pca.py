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
# A strip of centred rows has this many numbers, which stay in cache; but is wide enough for BLAS.
STRIP_NUMBERS, LEAST_STRIP_COLUMNS = 2**16, 512
TALL_GRAM_BLOCK = 40  # from so many rows, BLAS's products repay the copies that they need
GRAM_BLOCK_WORK = (
    8  # for an entry, as the plan is told: far too little, as tall blocks make fast tiles
)
ENTRIES_TO_IMAGES = 32  # in number, in a thread's part of a product; or adding would take the time
COMPONENT_TASKS = 16  # whose results the client fetches at once
# PCA's costs count float64 multiply-adds. Reading an entry from a store is worth this many, and
# one in memory this many; and a multiply-add of a sparse product, this many.
STORED_READ_COST, RESIDENT_READ_COST, SPARSE_PRODUCT_COST = 300, 20, 5


def band_rows(row_bytes: int) -> int:
    """Of a Gram matrix's band, if memory allows. A row's products with 64 outlast its read."""
    return max(2**28 // row_bytes, 64)


def gram_passes(n_rows: int, row_bytes: int) -> float:
    """Each band is read for itself, for half of the others, and for the components."""
    return 2 + (-(-n_rows // band_rows(row_bytes)) - 1) / 2


def component_columns(count: int, width: int) -> int:
    """That one task combines: few enough for a small result, and for several tasks."""
    return max(min(2**18 // count, width // 8), 2 * LEAST_STRIP_COLUMNS)


def kept_vectors(count: int) -> int:
    """By a restart of Lanczos on rows, whose products cost far more than a larger basis."""
    return count + max(2 * LANCZOS_SPARE, count // 2)


def scatter_cost(n_rows: int, width: int, entries: int, effort: int) -> float:
    return n_rows * (effort * entries) ** 2 / 2 + 5 * width**3


def krylov_cost(n_rows: int, width: int, entries: int, effort: int, n_probes: int) -> float:
    """Of a dozen passes."""
    products = n_rows * entries * (2 * effort * n_probes + STORED_READ_COST)
    return 12 * (products + 50 * width * n_probes**2)


def gram_cost(
    n_rows: int, width: int, entries: int, effort: int, count: int, reads: float
) -> float:
    """Sparse rows meet in few columns, but more often than if those were all alike."""
    products = (n_rows * entries * effort**2) ** 2 / width / 2
    eigenpairs = min(5 * n_rows, 60 * (count + EXTRA_PROBES)) * n_rows**2
    return products + eigenpairs + n_rows * entries * (effort * count + reads)


def lanczos_cost(n_entries: int, size: int, effort: int, count: int) -> float:
    """A decaying spectrum takes two thirds of so many vectors, and a flat one twice as many."""
    return (5 * count + 90) * (2 * effort * n_entries + 16 * size * kept_vectors(count))
