"""Every heuristic number, with its reason. Rounding limits and counts of arrays are not here.

Work is counted in float32 multiply-adds, and sizes in bytes. The numbers down to "Threads and
workers" can change the bits of a fit.
"""

from math import ceil, isqrt, log, sqrt

# --- Blocks and memory
BLOCK_BYTES = 2**25  # its read dwarfs the cost of a task, and many fit in memory at once
TASK_WORK = 2**27  # takes a few milliseconds, and so dwarfs the cost of a task
# Blocks to keep the threads evenly busy; and those of a fit that reads only some of them.
WANTED_BLOCKS, WANTED_BLOCKS_IF_PARTIAL = 32, 256
BLOCK_TO_SUMMARY = 8  # in size, at least; or adding summaries would take the time
SUMMARY_WORK = 1024  # or in work, for each byte of the summary
EVEN_BLOCKS = 64  # up to about this many, a last wave of blocks would leave most threads idle
RESULTS_TO_ROWS = 8  # where results are this much larger, it is cheap to read a chunk again
TASKS_IN_CLIENT = 4  # its threads share one allowance, so a block leaves room for this many
SAMPLE_MEMORY_PARTS = 5  # a sample takes one of these, as it is copied and blocks need room
KEPT_SHARE = 0.8  # of the free memory, as kept blocks are never spread quite evenly
INTERPRETER_BYTES = 450_000_000  # the most that Python and the libraries take without any row
ARRAY_SHARE = 0.6  # beyond this share of their limit, dask's workers spill to disk
LEAST_COMPILED_SUM = 2**14  # entries; NumPy adds fewer in less time than a compiled call takes
LEAST_COMPILED_PRODUCT = 2**21  # in work; a smaller one is not worth sharing, so BLAS has it
LEAST_SHARED_TABLE = 2**25  # the same for products among rows, which a fit makes only a few times
TILE_NUMBERS = 2**19  # in a tile's rows and codes, which should stay in cache
# The same where NumPy makes several arrays of a tile; and the rows that a fast product needs.
PLAIN_TILE_NUMBERS, LEAST_TILE_ROWS = 2**17, 64
DENSE_TILE_NUMBERS = 2**18  # limits the sparse rows that are made dense to measure their errors
# Products with codes are faster in sparse form above this K, up to this share of non-zeros
# in the first rows of a tile.
SPARSE_CODES_K, SPARSE_CODES_SHARE, SPARSE_CODES_PROBE = 64, 0.125, 32


def encoding_work(n_atoms: int, n_entries: int) -> int:
    """For one row and a codebook that mixes atoms: float64 products, and a small solve."""
    return 4 * n_atoms * (n_entries + n_atoms + 256)


def matching_work(n_atoms: int, n_entries: int) -> int:
    """The same for k-means, whose fixed costs are worth a few atoms and columns."""
    return (n_atoms + 32) * (n_entries + 8)


def update_work(n_atoms: int, width: int, mixes_atoms: bool) -> int:
    """What a step costs whatever its rows. Atoms that share rows must move in turn."""
    return n_atoms * width * (256 + 32 * n_atoms if mixes_atoms else 256)


# --- The sample and its seeds
# The sample has this many rows at least; and for each atom, to train on it, or only to seed.
SAMPLE_ROWS, TRAINING_ROWS_AN_ATOM, SEEDING_ROWS_AN_ATOM = 2**16, 2048, 128
WHOLE_SAMPLE_FACTOR = 1.5  # with under this many samples' rows, picking costs more than taking all
MERGED_SAMPLE_BYTES = 2**20  # up to here equal rows are merged, so that weights act as repeats
UNTRAINED_SEEDING_EFFORT = 4  # times the rows, as no training will mend poor seeds


def least_sample(n_atoms: int) -> int:
    """Fewer rows could not give distinct seeds, so less memory than this is refused."""
    return max(4 * n_atoms, 64)


def seeding_rows(n_atoms: int, row_work: int, n_entries: int) -> int:
    """k-means++ reads these once for each atom, so they should be cheap and stay in cache."""
    affordable = min(2**29 // row_work, 2**19 // n_entries)
    return max(4 * n_atoms, min(affordable, max(32 * n_atoms, 4096)))


# --- Training on the sample
FREE_WORK = 2**33  # about a fifth of a second, which a stage may always spend
FREE_ROUNDS_OF_SMALL_SAMPLE = 20  # if this many cost only that, minibatches save nothing
# The search among local optima runs if this many rounds on its rows are free. k-means needs it
# less, as its minibatches make moves of their own.
ROUNDS_TO_SEARCH, KMEANS_ROUNDS_TO_SEARCH = 20, 200
# The search may always take this many rounds. It ends after more failed moves in a row than this.
LEAST_SEARCH_ROUNDS, SEARCH_FAILURES = 50, 5
# A move is judged after it has settled to this tolerance, in at most this many rounds.
TRIAL_TOL, TRIAL_ROUNDS = 2e-4, 20
# and is kept if it gains this share of the loss, which is more than further rounds would.
TRIAL_GAIN = 1e-3
KMEANS_WHOLE_SAMPLE_PRECISION = 100  # divides `tol`, as a whole sample has no noise to stop at
# The most blocks in a round on the sample; and those in which several starts are compared.
SAMPLE_BLOCKS, COMPARISON_BLOCKS = 32, 8
# Extrapolation first goes on by this share of a move. It grows by one factor, or shrinks by one.
FIRST_REACH, REACH_GROWTH, REACH_SHRINKAGE = 0.5, 1.1, 1.5
LEAP_PATIENCE = 2  # a leap that fails gains nothing, so one such round does not end the fit
MOMENTUM, NON_NEGATIVE_MOMENTUM = 0.5, 0.9  # the more codes overlap, the more it helps
LAST_RATE = 0.1  # of the moving average, which then remembers about ten batches
MOST_MINIBATCHES = 64  # in a round of the solver of that name, so that many workers share each
# The rows an atom to which a budget may shrink a batch. With fewer, small clusters die.
LEAST_BATCH, KMEANS_LEAST_BATCH = 4, 24
LEAST_STEPS_A_ROUND = 4  # under a budget, so that a round's loss is known
# Minibatch steps that codes which mix atoms need, and the least rounds over which they are spread.
MINIBATCH_STEPS, LEAST_MINIBATCH_ROUNDS = 200, 2
KMEANS_MINIBATCH_STEPS, KMEANS_LEAST_MINIBATCH_ROUNDS = 32, 5  # the same for k-means
MOVE_DISCOUNT = 0.5  # neighbours adjust after a k-means move, so it costs less than it seems to
# After what share of the minibatches centres move, judged on what share of the search's rows, and
# at what discount. They start early, as wide rows leave most seeds alone in their clusters.
MOVES = (
    (0.03, 0.25, MOVE_DISCOUNT),
    (0.08, 0.25, MOVE_DISCOUNT),
    (0.16, 0.5, MOVE_DISCOUNT),
    (0.27, 0.5, MOVE_DISCOUNT),
    (0.4, 0.75, MOVE_DISCOUNT),
    (0.54, 1.0, MOVE_DISCOUNT),
    (0.68, 1.0, 1.0),
)
# These moves follow while one split gains this many times the median, as where two true clusters
# share a centre. The last leaves time to settle.
LATE_MOVES, OUTSTANDING_SPLIT = (0.74, 0.8, 0.86), 3
ROWS_BEFORE_MOVE, ROWS_AFTER_MOVE = 12, 100  # for each atom; with fewer, moves do harm


def are_rows_wide(n_rows: int, width: int, n_atoms: int) -> bool:
    """Too wide for k-means' minibatches. Many centres need the moves between those all the same."""
    return n_atoms * width > 4 * n_rows and n_atoms <= 32


def search_rows(n_atoms: int, row_work: int) -> int:
    """Enough rows to judge a move, and more where rounds on them are cheap."""
    least = min(FREE_WORK // (32 * row_work), 4096)
    return max(128 * n_atoms, min(max(FREE_WORK // (500 * row_work), least), 2**14))


def kmeans_minibatch_rounds(n_steps: int, free_rounds: int) -> int:
    """For rounds of that many steps. Where they are cheap, twice the steps gain a little more."""
    cheap = min(2 * KMEANS_MINIBATCH_STEPS // n_steps, free_rounds // 2)
    least = LEAST_MINIBATCH_ROUNDS if final_rounds(free_rounds) else KMEANS_LEAST_MINIBATCH_ROUNDS
    return max(cheap, -(-KMEANS_MINIBATCH_STEPS // n_steps), least)


def final_rounds(free_rounds: int) -> int:
    """Full rounds that end the training. Only a few are not worth starting."""
    return min(2 * free_rounds, 300) if free_rounds > 4 else 0


def block_work(n_atoms: int, width: int) -> int:
    """The least that is worth a task, and the K × d sums that it returns."""
    return max(TASK_WORK, 1536 * n_atoms * width)


def batch_size(
    n_rows: int, n_atoms: int, width: int, row_work: int, mixes_atoms: bool, effort: float
) -> int:
    """With fewer rows an atom, atoms settle on single rows; with less work, threads idle."""
    least, n_tasks = (8 * n_atoms, 1) if mixes_atoms else (32 * n_atoms, 2)
    least = min(least, max(n_rows // 6, 8 * n_atoms))  # few rows still give several steps
    work = max(n_tasks * TASK_WORK, 2 * update_work(n_atoms, width, mixes_atoms))
    # k-means gains nothing from more than 20 steps a round, and longer ones keep more threads busy.
    longer = 0 if mixes_atoms else min(n_rows // 20, 4 * TASK_WORK // row_work)
    most = 2**14 if mixes_atoms else min(max(n_rows // 8, TASK_WORK // (2 * row_work)), 2**14)
    return max(least, int(effort * max(longer, min(work // row_work, most))))


def batch_size_within(most_rows: int, n_atoms: int, least_an_atom: int) -> int:
    """Under a budget of rows, many small steps get further than a few large ones."""
    return max(most_rows // 64, min(least_an_atom * n_atoms, max(most_rows // 6, 4 * n_atoms)))


def blocks_a_batch(batch_work: int, block_work: int) -> int:
    """A light batch is not worth a graph. Otherwise, even numbers keep pairs of threads busy."""
    return 1 if batch_work < TASK_WORK // 2 else 2 * min(max(batch_work // (8 * block_work), 1), 16)


# --- Training NMF
# The power method has this many vectors to spare, and takes at most this many rounds. It stops
# when a round adds less than this share of the last atom's variance.
SPARE_GUESSES, SUBSPACE_ROUNDS, SUBSPACE_TOL = 10, 10, 0.003
# The rotation need only be roughly the best, and the largest columns decide it.
VARIMAX_ROUNDS, VARIMAX_TOL, VARIMAX_COLUMNS_AN_ATOM = 30, 1e-2, 64
START_TRIAL_ROUNDS = 6  # by when the turned subspace has overtaken the seeds, if it ever will
FEW_BATCHES = 4  # up to here, full rounds get further in a given time than minibatches do
# If one batch settles in this many rounds, to this many times `tol`, so will the whole sample.
PROBE_ROUNDS, PROBE_SLACK = 12, 10
PLATEAU_PRECISION = 10  # divides `tol` in a fit that is slow, whose loss may creep and fall again
# A trend is judged on spans of this many rounds at least, as the first gains say little of it.
# Only a round that gains under this share of `tol` needs none.
LEAST_TREND_ROUNDS, NO_GAIN = 4, 0.01


def varimax_rows(n_atoms: int, width: int, n_entries: int) -> int:
    """Enough to tell light topics from heavy ones. A sparse row tells less, and costs less."""
    return max(4096, 64 * n_atoms * width // n_entries)


def start_trial_rows(n_atoms: int) -> int:
    """Enough to tell a good start from a bad one."""
    return max(1024, 8 * n_atoms)


def nmf_rounds(free_rounds: int, has_minibatches: bool) -> int:
    """A few seconds' worth. A fit that needed minibatches has long plateaus, and so gets more."""
    if has_minibatches:
        return min(16 * free_rounds, 1000) if free_rounds >= 8 else 4 * final_rounds(free_rounds)
    return min(max(10 * free_rounds, 50), 1000)


# --- Passes over all rows
# The most passes by default. With those that sample and score, "auto" reads the data 8 times.
AUTO_PASSES, MINIBATCH_PASSES, FULL_PASSES = 6, 100, 300
SHARED_PASSES = 3  # for several K, as the slowest one's last passes change no comparison
KMEANS_PASSES_AFTER_WHOLE_SAMPLE = 2  # they place rare clusters; other schemes gain nothing
FREE_PASSES = 0.1  # training that is worth less does not cost a budget a whole pass
GREEDY_PATIENCE = 5  # rounds without gain before a fit stops, as a greedy encoder's loss is noisy
BLOCKS_A_SHARD = 8  # at least, to keep several workers busy
# The shares of `max_time` for reading: a sample, a radius, PCA's one pass, and one of Krylov's.
TIME_TO_SAMPLE, TIME_TO_MEASURE, TIME_FOR_MOMENTS, TIME_FOR_KRYLOV_PASS = 1 / 3, 0.1, 0.4, 0.05
LEAST_TIMED_BLOCKS = 16  # fewer say too little of an ordered store, however short the time is
# An estimated loss is measured on as many blocks as the fit has read, within these limits;
LEAST_ESTIMATE_BLOCKS, MOST_ESTIMATE_BLOCKS = 8, 32
# and of those on this many rows in all, in this many pieces.
ESTIMATE_ROWS, ESTIMATE_PIECES = 2**14, 64
STALE_GAIN = 0.05  # after a pass that gained more than this share, the loss that it met is too old
# Enough rows to tell the loss of the mean: in a sample; and in a stream, whose first few rows lie
# close to their own mean whatever follows.
BASELINE_ROWS, STREAM_BASELINE_ROWS = 4096, 32
# A fit is worse than the mean at this many times its loss. An estimate is rougher.
BASELINE_MARGIN, BASELINE_MARGIN_OF_ESTIMATE = 1.01, 1.25
WORST_ROWS = 16  # that a step carries, and so the dead atoms that it can revive


def worst_rows_of_pass(width: int) -> int:
    """A pass looks for rare rows too, so it carries as many as are cheap to send."""
    return min(max(2**15 // width, WORST_ROWS), 256)


def most_shards(numbers_in_sums: int) -> int:
    """More shards update the atoms more often, but the client holds the sums of each."""
    return min(max(2**22 // numbers_in_sums, 1), 8)


# --- Streams
# An iterator's small arrays are joined up to a size that starts here, and doubles up to here.
FIRST_BATCH_BYTES, BATCH_BYTES = 2**15, 2**24
# A review is due when the weight has grown by this share, the mean loss has risen by this one,
# or it has fallen by this one, as shorter rows shrink an automatic radius.
REVIEW_GROWTH, REVIEW_RISE, REVIEW_FALL = 0.5, 0.03, 0.15
# While new rows are like the old, reviews take this share of the effort, and wait for the weight
# to grow by this factor; or by this one, if the reservoir is full and shows little that is new.
STEADY_EFFORT, STEADY_GROWTH, STEADY_GROWTH_OF_SAMPLED = 1 / 16, 4, 32
LEAST_STEADY_ROWS = 512  # at the last review; fewer say too little, and reviews of them are cheap
REVIEW_ROUNDS = 5  # full ones at a review's end, so that new and old atoms can be compared
STALE_SUMS = 0.1  # sums whose loss is further than this share from the reservoir's are made again
RESERVOIR_INTAKE = 2  # times its share are drawn of a changing stream, for thinning to choose from
THINNED_SHARE = 0.75  # of a full reservoir is kept, so that it is not full again at once
SURPRISING_ROW = 4  # rows are drawn by error too, if that makes the worst this much likelier
# That encodes them again, so in a steady stream it takes a block, or a row, with this many times
# the usual loss.
UNUSUAL_BLOCK, UNUSUAL_ROW = 1.5, 32


def reservoir_rows(n_atoms: int, row_bytes: int) -> int:
    """Enough to train on, within 64 MB unless K needs more."""
    return max(min(max(256 * n_atoms, 8192), 2**26 // row_bytes), 16 * n_atoms)


def steady_usage_gap(n_atoms: int, n_earlier: float, n_later: float) -> float:
    """The share of their usage in which two sets of like rows may differ: a little over chance."""
    return min(0.05 + 0.5 * sqrt(n_atoms / n_earlier + n_atoms / n_later), 0.3)


def sampling_bias(n_atoms: int, n_rows: float) -> float:
    """The share by which atoms fit the rows that they were trained on better than the others."""
    return min(3 * n_atoms / n_rows, 0.2)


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
GRAM_BLOCK_WORK = 8  # an entry, as the plan is told: too little, as tall blocks make fast tiles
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


# --- Kernels
# Landmarks by default: at least, and for each atom; and those that only start an exact fit.
LANDMARKS, LANDMARKS_AN_ATOM, ROUGH_LANDMARKS = 512, 4, 256
# Landmarks are chosen from this many rows at least, and for each landmark.
CANDIDATES, CANDIDATES_A_LANDMARK = 2048, 4
SAVED_CANDIDATES_A_LANDMARK = 8  # rows to choose from, when an exact model's stream is saved
# The rows of a sample that serves only to choose landmarks; and the numbers that set a width.
LANDMARK_SAMPLE_ROWS, CALIBRATION_NUMBERS = 2**14, 2**22
# A few first landmarks show which rows are rare, and this many of those become candidates.
FIRST_LANDMARKS, RARE_ROWS = 32, 256
# Rows in a block of that search, and numbers in a block of a sample's features: a task's worth.
RARE_SEARCH_BLOCK_ROWS, FEATURE_BLOCK_NUMBERS = 2**13, 2**20
FEATURE_TILE_ROWS = 2**12  # limits the memory for a reservoir's features
LEAST_LANDMARK_MASS = 1e-3  # of its even weight, so that a landmark stays a candidate in a stream
SPARE_DIRECTIONS = 32  # beyond 2 K in kernel PCA's sums, as later rows may bring them forward
CHEAP_GRAM_WORK = 2**38  # up to here an exact fit takes seconds, and so is the default
# An exact fit takes at most this many iterations by default, and warns if it will take this long.
EXACT_ITERATIONS, LONG_FIT_SECONDS = 300, 1800
EXACT_SWEEPS = 1.5  # its time, in Gram matrices: half of one at first, and then the moved rows
FEATURE_OVERHEAD = 64  # the work with a kernel value, beyond computing it
LANDMARKS_AT_ONCE = 2048  # an exact model has every row as one, but a task holds only tiles
SWEEP_WORK_A_WAIT = 2**37  # for each thread: a second or two, which dwarfs a round trip
SHORT_STEP_WORK = 2**32  # one thread does this in the time that a cluster takes to share it out
PACKING_ENTRIES = 32  # laying a row out for a tile takes as long as this many of its entries
SUM_WORK = 64  # to read or write one of the sums, which lie beyond the cache
SHORT_STEPS_A_TASK = 64  # at most a few seconds, in which the client sees no progress
PARCEL_BYTES = 2**23  # of moved rows: under the size at which dask warns of a large graph


def n_bands(n_rows: int) -> int:
    """Of an exact fit. A sweep has about the square of this many tasks: they grow with the rows."""
    return 1 if n_rows < 2000 else min(2 * ceil(sqrt(n_rows) / 60), 64)


# --- Nearest atoms
ATOMS_FOR_ORIGIN = 7  # the median of so few lies amid the atoms, and costs nothing
PRUNING_SPEED_UP = 5  # the bounds' two products must be this much cheaper than the full one
PRUNING_LEAST_DIRECTIONS, PRUNING_MOST_DIRECTIONS = 32, 128  # fewer bound loosely, more cost time
PRUNING_POWER_STEPS = 2  # the subspace need only be roughly the best
PRUNING_LEAST_INSIDE = 0.6  # with less of the atoms' squares in the subspace, few are ruled out
PRUNING_DRIFT = 0.004  # once that share has changed by this much, a new subspace pays
PRUNING_MOST_LEFT = 1 / 4  # measuring more of the atoms singly is slower than the full product

# --- Seeding, and moves out of local optima
SEEDING_TABLE_ROWS = 1500  # limits the memory for all the products among the rows
SEEDING_PRODUCTS = 2**19  # with the candidates that are drawn at once, so that they stay in cache
SEEDING_GROWTH = 4  # candidates are drawn for one in this many seeds so far, so few are outdated
SPLIT_ROUNDS = 4  # of 2-means, enough to tell what splitting a cluster would gain
MOVE_NOISE = 0.2  # log-normal, on gains and costs, so that random moves differ but stay likely
MERGE_MOST_GAINED = 0.1  # share of its weight that a cluster can take in and barely move
DISTANCE_TILE_ENTRIES = 2**20  # limits the memory for the distances among atoms
RELOCATION_CHAINS = 2  # they end in different optima, and run side by side
# Transfers end at a sweep that gains this share of the loss, or when this many more like it could
# not beat the best partition.
TRANSFER_TOL, TRANSFER_PATIENCE = 1e-6, 20
TRIAL_OVERHEAD = 2**18  # the Python around a trial's transfers, in their multiply-adds
# With more rows, or more numbers in them and in their bounds, only a few trials could be afforded.
RELOCATION_ROWS, RELOCATION_NUMBERS = 2**14, 2**22


def relocation_work(n_rows: int, n_atoms: int, width: int) -> int:
    """For each chain, in float64: that of some plain rounds, within about 20 to 150 ms."""
    return min(max(2**26, 16 * n_rows * n_atoms * width), 2**29)


def relocation_failures(n_atoms: int) -> int:
    """In a row, after which a chain ends. More centres have more moves to try."""
    return 8 * n_atoms


def n_relocated(n_atoms: int, uniform: float) -> int:
    """Mostly one centre moves. Few centres may all have to, as where a whole pattern must turn."""
    return 1 if uniform < 0.5 else 2 if uniform < max(0.6, 1 - 2 / n_atoms) else n_atoms


# --- Encoders and updates
# In training, coordinate descent may stop `tol` above the least loss, if that is within these.
LEAST_SLACK, MOST_SLACK = 1e-6, 1e-4
# It takes at most this many times its usual sweeps, unless it is this slow.
DESCENT_PATIENCE, SLOWEST_DESCENT = 3, 20
SETTLED_IMBALANCE, SETTLED_DUALITY_GAP = 1e-10, 1e-8  # either, relative, settles a code
SPLITTING_MOST_STEPS = 20_000  # only nearly dependent atoms need more
SPLITTING_STEPS_A_CHECK = 3  # a check costs about half as much as a step
# After this many, a gradient step checks a code too. It costs one more projection, but is content
# with one that is rounded to float32.
SPLITTING_LATE_STEPS = 60
SPLITTING_RELAXATION = 1.6  # 2 is best for a smooth penalty, and 1 for a polytope
SPLITTING_NUMBERS = 2**14  # in the codes of rows that step together, whose history should be cached
STIFFNESS_MOST_FACTOR = 8.0  # in one change, as a code that does not move tells no curvature
LEAST_STIFFNESS = 2.0**-40  # of the trace; with less, a step would magnify rounding
ANDERSON_DEPTH = 8  # steps that are mixed. More save few steps, and make each one slower
ANDERSON_RIDGE = 1e-8  # limits the mix where the steps are nearly alike
ANDERSON_SETBACK = 1.5  # a mix is taken back if the next step's square grows by more than this
# Newton's steps for a projection on an ℓp ball end below this size. The next projection goes on
# from there, so they are exact by the time that a code settles.
LP_LAST_STEP = 0.1
LP_JOINT_SWEEPS = 8  # nearly always enough; after them the multiplier is safely bracketed
# The time for a code, in that of an active-set method: of a user's box or simplex, beyond that
# method's own; of a user's other codebooks; and of an ℓp ball that has no direct encoder.
POLYTOPE_EFFORT, PROXIMAL_EFFORT, LP_BALL_EFFORT = 1, 20, 20


def first_stiffness(rank: int) -> float:
    """About the mean eigenvalue of a Gram matrix of trace one."""
    return 0.5 ** rank.bit_length()


def splitting_step_work(n_atoms: int, rank: int) -> int:
    """For one row: two float64 products, and the mix."""
    return 4 * n_atoms * (rank + 64)


ATOM_SWEEPS = 2  # the codes change next, so an exact update would be wasted
SETTLED_SWEEP = 1e-5  # sweeps end at one whose squared move is this share of the first's
LARGE_COLUMNS = 64  # that PCA may always treat apart, as they dwarf the others
EIGEN_SUBSET_SHARE = 1 / 4  # for more of the eigenpairs, finding them all is faster

# --- What stands in for the rows of earlier fits
GROUP_HALVINGS = 3  # of each cluster, so that later centres can share it out in new ways
GROUP_LLOYD_ROUNDS = 3  # a rough halving is enough
GROUP_MOST_NUMBERS = 2**21  # the groups' means must not dwarf a model that is already large
GROUP_LARGEST_SHARE = 1 / 8  # a row that makes up more of a mean would show through it
STAND_IN_MATCHING_ROUNDS = 30  # between the old codes' moments and the codebook
STAND_IN_SHRINKAGE = 0.15  # of the usual coefficient, that a penalty takes in each such round
STAND_IN_UNSHRINKING_ROUNDS = 3  # enough for the rows to be encoded to about their codes
STAND_IN_OVERSHOOT = 0.75  # the guessed share of the loss that is due to a bound, if all meet it
RENUMBERING_ROWS = 256  # enough to show that reordered atoms fit worse

# --- Tiles and widths of kernels
FEATURE_TILE_ENTRIES = 2**19  # of the kernel's values against the landmarks, which stay in cache
KERNEL_SAMPLE_ROWS = 1024  # enough for a median row, and to see the columns' sizes
KERNEL_SPREAD_ROWS = 512  # all their pairs are measured, for the default gamma
KERNEL_EXAMINED_ROWS = 384  # their Gram matrix is diagonalised, to check a user's kernel
KERNEL_DIAGONAL_ROWS = 128  # a user's function gives a whole square for each piece of diagonal
# A row this many times beyond the bulk's squared radius must not set the kernel's width.
KERNEL_BULK_SHARE, KERNEL_FAR_ROW = 0.9, 100
FLOAT32_EXPONENTS = 0.02, 50  # below, rounding swamps what little varies; above, it grows large
DEGENERACY_ROWS = 64, 2**14  # a few rows are compared with many, so that they meet neighbours
DEGENERATE_RANGE, DEGENERATE_OVERLAP = 1e-8, 1e-4  # shares of k(x, x) under which a fit is useless
LANDMARK_PROPOSALS = 64  # drawn at once: more make faster products, but more are rejected
CANDIDATES_A_PIECE = 288  # their part of the factor stays in cache, and is worth a thread's call
GRAM_ENTRY_OVERHEAD = 32  # the fixed cost of an entry, in columns
GRAM_TILE_ROWS = 528  # a tile of twice as many columns stays in the cache
GRAM_TILE_MOST_WIDENING = 4  # few rows make short tiles, which may then be wider


def seeding_candidates(n_atoms: int, work_each: int) -> int:
    """scikit-learn's number for k-means++, or more where their multiply-adds cost nothing."""
    return max(2 + int(log(n_atoms)), min(2**22 // (work_each + 1), 16))


def descent_sweeps(condition: float) -> int:
    """After which few atoms enter or leave a code."""
    return ceil(2 * log(min(max(condition, 2), 1000)))


def atom_sweeps(work_each: int, are_non_negative: bool) -> int:
    """Where sweeps cost little, more of them save steps; above all if codes overlap, as in NMF."""
    work, most = (2**20, 64) if are_non_negative else (2**16, 32)
    return min(max(work // work_each, ATOM_SWEEPS), most)


def descent_work(n_atoms: int, n_entries: int) -> int:
    """As `encoding_work`, where coordinate descent alone gives the codes."""
    return 3 * n_atoms * (n_entries + 4 * n_atoms + 96)


def atom_stretches(n_atoms: int, width: int) -> int:
    """Of a sweep. Each costs a few more passes over its atoms, which its product must dwarf."""
    return max(min(n_atoms * n_atoms * width // 2**22, n_atoms // 32, 16), 1) if n_atoms > 96 else 1


def stand_in_rows(n_atoms: int, width: int) -> int:
    """New atoms overfit few stand-ins. Wide ones are costly, and need only have the moments."""
    return min(max(32 * n_atoms, 1024), max(2**20 // width, 4 * n_atoms))


# --- Threads and workers
BLOCKS_A_THREAD = 64  # between two looks at a pass's sum: with fewer, threads would often wait
# A task on a cluster reads at most this much, as a worker that dies takes its task's work along.
TASK_BYTES = 2**30
BLOCKS_OF_LONG_START = 1024  # describing this many keeps the workers waiting for some 50 ms
KEPT_GROUPS_A_THREAD = 2  # each is a task in every step, but a dead worker's can be shared out
KEPT_GROUPS_IN_MEMORY = 8  # at least, in a thread's share: a worker that gets too many can spill
LIGHT_GRAPH_BYTES = 2**22  # the scheduler passes on this much in about the time of a round trip
BLOCKS_TO_READ_AHEAD = 16  # for each thread; fewer are in the disk's cache, or soon read
REMOTE_READS_AHEAD = 4  # for each thread, as a server's answer can take as long as a few blocks
WORK_A_CALL = 2**26  # of a step, for each thread that helps with it: more than a direct call costs
STEPS_WITHOUT_LOST_HELPER = 100  # before it is tried again, as each failed call is logged
HELPER_SECONDS = 10.0  # for which a worker keeps its part of a sample when no step asks for it
# The least work in a part of a compiled loop. A thread takes a few, so that all end alike.
PART_WORK, PARTS_A_THREAD = 2**19, 4
WORK_BEFORE_SHARING = 2**33  # in a process, so that a first small fit need not compile the means
WORK_TO_SHARE = 2**23  # a call with less stays on one thread, and so need not ask how many it has
ENTRY_WORK = 32  # of reading or writing an entry that is not in the nearest caches
SPARSE_EFFORT = 8  # of a multiply-add in a sparse product
STANDBY_LOOKS = 4000  # for a part, in a few milliseconds, which outlast the gaps within a step


def shortest_task(n_blocks: int, n_threads: int) -> int:
    """In blocks. A few threads then end within 3%. Hundreds would swamp the scheduler that way."""
    return n_blocks // (min(max(1024 // n_threads, 8), 32) * n_threads)


def visit_seconds(overhead: float) -> float:
    """For which training runs on a worker before it reports. That must dwarf the report's cost."""
    return min(max(1.0, 30 * overhead), 60.0)


def threads_worth_waking(work: int) -> int:
    """They wake one after another, each in about the time of 2²¹ multiply-adds."""
    return isqrt(work >> 21)


# --- Progress and checkpoints
# Short jobs show no bar, and long ones redraw it no faster than the eye follows.
PROGRESS_DELAY_SECONDS, REDRAW_SECONDS = 1.0, 0.2
# A log has a line for each new stage, and now and then within a long one, but never a flood.
STAGE_LINE_SECONDS, LINE_SECONDS = 2.0, 30.0
LEAST_FOLLOWED_BLOCKS = 8  # a smaller graph on a cluster ends before its bar could move
POLL_SECONDS, ROLL_CALL_SECONDS = 0.2, 2.0  # between a wait's looks at the clock, and the workers
WORKER_PAUSE_SECONDS = 60.0  # if spilling has not freed a paused worker by now, it will not
# Work goes on for this many times as long as it takes to write a checkpoint, and at least a second.
WORK_PER_CHECKPOINT, CHECKPOINT_SECONDS = 100, 1.0
CHECKPOINT_BYTES_A_SECOND = 2e8  # how fast a first write is expected to be
# Data up to this size is hashed value by value. Larger data is known by its files, and by
# stretches of this many rows.
HASHED_WHOLE_BYTES, HASHED_STRETCH_ROWS = 2**25, 256
# A model knows a store by its last rows: as many as have this many values, within these limits.
ENDING_VALUES, LEAST_ENDING_ROWS, MOST_ENDING_ROWS = 2**16, 4, 256
LEAST_ENDING_CHANGES = 8  # from row to row; with fewer, as in padding, other data may end alike
ENDING_READ_BYTES = 2**26  # the most that a fit decodes for the sake of a later update

# --- Certificates and pictures
# At most this many rows, and one in this many, set a certificate's origin and then do not count.
ORIGIN_ROWS, ROWS_AN_ORIGIN_ROW = 64, 20
# The default cap adds this share of the loss to the gap, and is at least this many losses.
CAP_GAP_SHARE, LEAST_CAP = 0.005, 20
# At an elbow the loss has just fallen by this share, and this many times faster than ever after.
ELBOW_DROP, ELBOW_SHARPNESS = 0.1, 3
ELBOW_LEAST_SLOPE = 1e-3  # flatter slopes count as equally flat
USAGE_ROWS = 10_000  # enough to tell each atom's mean coefficient
# A picture's rows come from this many blocks, and take at most this much memory.
PICTURE_BLOCKS, PICTURE_BYTES = 16, 2**26

# --- Reading, writing and starting clusters
REQUESTS_AT_ONCE = 32  # to an object store: enough to hide its latency
REQUESTS_A_READ = 64  # in flight: a block of 1 MB chunks then waits for one round trip
S3_CONNECTIONS = 128  # of a process. botocore's 10 would queue the requests of one block
MAPPED_BYTES = 2**24  # malloc may reuse a smaller block, which is quicker than mapping a new one
METADATA_KEPT = 16  # arrays whose parsed metadata a process keeps: a job seldom reads more
REQUEST_BYTES = 2**20  # takes about as long as one more request, so a smaller read wastes time
ROWS_WORTH_A_READ = 256  # of narrow rows, so that a tight memory limit can be met
# Seconds to wait before each new try of a read, and for a web server that sends nothing.
READ_RETRY_PAUSES, SILENT_SERVER_SECONDS = (0.1, 0.5, 2.0), 300
# Temporary copies that a process keeps. Each is an open file, and unpacked text is large.
MOST_DOWNLOADED_FILES, MOST_UNPACKED_FILES = 64, 4
SMALL_MEMMAP_BYTES = 2**25  # joblib makes memmaps unasked, so results for small ones stay in memory
LEAST_SENTINEL = 999  # a smaller fill value, such as 0, 1 or 255, may be data and not "missing"
MOST_HALF_LIVES = 100  # after these a weight counts for nothing, and is slow to compute with

# A layout is called slow if whole chunks of rows are this large, or there are many small chunks.
TALL_CHUNK_BYTES, SMALL_CHUNK_BYTES, MANY_CHUNKS = 2**28, 2**17, 2**12
MOST_DECODINGS_A_PASS = 2  # a chunk that is decoded more often earns a warning
CHUNKS_A_BLOCK = 512  # smaller chunks than this would be slow to read, so a writer joins them
STORES_CONFIRMED_A_TASK = 8  # to be there, at a request each
CHANGE_CHECK_SHARE = 0.01  # of the time, that optional checks for changed files may take
CHANGE_CHECKSUM_BYTES = 2**26  # decoded on opening, so that later rows are not taken for a change
# The first few tell the kind of an xarray group's arrays, and of a lazy column's objects.
EXAMINED_GROUP_MEMBERS, EXAMINED_FRAME_CELLS = 4, 100

# Batches of Parquet take little memory, but each costs some microseconds a column.
PARQUET_BATCH_BYTES, PARQUET_LEAST_BATCH_ROWS = 2**22, 512
PARQUET_BUFFER_BYTES = 2**16  # without a buffer, pyarrow reads a column of a row group whole
PARQUET_HEAD_ROWS = 16  # lists are read this few at a time while their length is not yet known

CSV_CHUNK_BYTES = 2**16  # the first chunk must show the encoding and the separator
# A piece must dwarf the cost of a call to the parser, which grows with the columns.
CSV_PIECE_BYTES, CSV_LEAST_PIECE_LINES = 2**21, 32
CSV_LONGEST_ROW_BYTES = 2**26  # a longer one is taken for an open quote, before it fills the memory
# The detector of separators is slow, above all on long words. It must see more than a title.
CSV_DETECTOR_LINES, CSV_DETECTOR_WORD_LENGTH = 100, 40
# Columns are judged by this much of a table. Every later cell is checked as it is read.
CSV_EXAMINED_LINES, CSV_EXAMINED_CELLS, CSV_LEAST_EXAMINED_ROWS = 1000, 100_000, 8
CSV_LONG_RUN = 8  # this many values rise or fall throughout by chance once in 20,000
# Fewer and smaller numbers in even steps, such as 1, 2, 3, are too common a row to be doubted.
CSV_LEAST_SCALE_LENGTH, CSV_LEAST_SCALE_VALUE = 5, 100
CSV_OUTLIER_RANGES = 3  # an outlier lies this many of its column's ranges from the middle
CSV_LEAST_TOTAL_RATIO = 2  # to the largest other row, for an unlabelled one to be taken for a total
# One varied decimal in ten begins with a zero, so this many lack it by chance once in 40,000.
CSV_MANY_DECIMALS, CSV_VARIED_DECIMALS = 100, 10

# A task is blamed for each death of a worker that held it, and batch workers end in bursts.
# With many more, a task that does kill its worker would go on for long.
LEAST_ALLOWED_FAILURES = 7
LOST_WORKER_TIMEOUT = "1h"  # by default dask gives up a worker that takes 15 s to restart
# How long a client, and a worker, wait for a scheduler: a wrong address should soon show.
JOIN_SECONDS, WORKER_JOIN_SECONDS = 30, 60
# How often to look whether a cluster is up, and how long its workers have to leave by themselves.
CLUSTER_POLL_SECONDS, WORKER_EXIT_SECONDS = 0.1, 10
