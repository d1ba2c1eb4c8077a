"""Numbers of PCA."""

# --- PCA
PCA_NARROW_WIDTH = 2048  # up to here the d × d matrix is cheap, and is kept for `partial_fit`
# From this width products take most of the time, so float32 ones are tried; if K leaves this many
# columns for each component, and their rounding stays under this share of each eigenvalue.
FLOAT32_WIDTH, FLOAT32_COLUMNS_A_COMPONENT, FLOAT32_ROUNDING = 256, 4, 1e-5
# Lanczos on such rows tries them after this many iterations, which have then found the directions
# that round the worst; and keeps them if their rounding leaves this margin to the tolerance.
FLOAT64_ITERATIONS, FLOAT32_MARGIN = 2, 10
# It forms the Gram matrix in float32 if the least variance is under so many times the mean of the
# later ones, which makes it slow; unless the first is so many times it, and rounding would show.
FLAT_SPECTRUM, STEEPEST_FOR_FLOAT32 = 2, 1000
# From strips that dwarf adding their products up, in parts that each hold a matrix of their own.
GRAM_STRIP_COLUMNS, GRAM_PARTS = 4096, 8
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
SIGN_NUMBERS = 2**16  # of the components, whose signs are fixed at once: their copies stay small
# A strip of centred rows has between so many numbers, to dwarf a call and to stay in some cache.
LEAST_STRIP_NUMBERS, MOST_STRIP_NUMBERS = 2**16, 2**19
STRIP_COLUMNS = 512  # within those limits, as BLAS is slow on fewer
TALL_GRAM_BLOCK = 40  # from so many rows, BLAS's products repay the copies that they need
GRAM_BLOCK_WORK = (
    8  # for an entry, as the plan is told: far too little, as tall blocks make fast tiles
)
ENTRIES_TO_IMAGES = 16  # in number, in a thread's part of a product; or adding would take the time
COMPONENT_TASKS = 16  # whose results the client fetches at once
# PCA's costs count float64 multiply-adds. Reading an entry from a store is worth this many, and
# one in memory this many; and a multiply-add of a sparse product, this many.
STORED_READ_COST, RESIDENT_READ_COST, SPARSE_PRODUCT_COST = 300, 20, 5
GRAM_OVERHEAD = 2**28  # the cost of the Gram solver's many small tasks


def strip_columns(n_rows: int, is_thin: bool) -> int:
    """A thin strip has a call for each block that it meets, and so is as large as may be."""
    numbers = min(max(n_rows * STRIP_COLUMNS, LEAST_STRIP_NUMBERS), MOST_STRIP_NUMBERS)
    return max((MOST_STRIP_NUMBERS if is_thin else numbers) // n_rows, 1)


def band_rows(row_bytes: int) -> int:
    """Of a Gram matrix's band, if memory allows. A row's products with 64 outlast its read."""
    return max(2**28 // row_bytes, 64)


def gram_passes(n_rows: int, row_bytes: int) -> float:
    """Each band is read for itself, for half of the others, and for the components."""
    return 2 + (-(-n_rows // band_rows(row_bytes)) - 1) / 2


def component_columns(count: int, width: int) -> int:
    """That one task combines: few enough for a small result, and for several tasks."""
    return max(min(2**18 // count, width // 8), 2 * STRIP_COLUMNS)


def kept_vectors(count: int) -> int:
    """By a restart of Lanczos on rows, whose products cost far more than a larger basis."""
    return count + max(2 * LANCZOS_SPARE, count // 2)


def eigen_cost(size: int, count: int) -> float:
    """By LAPACK, or by Lanczos."""
    return min(5 * size, 20 * (count + EXTRA_PROBES)) * size**2


def is_float32_gram_cheap(n_rows: int, count: int) -> bool:
    """Beside the passes that a flat spectrum would take; and small beside the rows."""
    return n_rows <= min(16 * (5 * count + 90), GRAM_STRIP_COLUMNS)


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
    combining = n_rows * entries * (effort * count + reads)
    return products + eigen_cost(n_rows, count) + combining + GRAM_OVERHEAD


def lanczos_cost(n_entries: int, size: int, effort: int, count: int) -> float:
    """A decaying spectrum takes two thirds of so many vectors, and a flat one twice as many."""
    return (5 * count + 90) * (2 * effort * n_entries + 16 * size * kept_vectors(count))
