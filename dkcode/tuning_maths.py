"""Temporary home of the heuristic numbers of maths/; merged into tuning.py."""

from math import log

# Nearest atoms
ATOMS_FOR_ORIGIN = 7  # the median of so few lies amid the atoms, and costs nothing
PRUNING_SPEED_UP = 5  # the bounds' two products must be this much cheaper than the full one
PRUNING_LEAST_DIRECTIONS, PRUNING_MOST_DIRECTIONS = 32, 128  # fewer bound loosely, more cost time
PRUNING_POWER_STEPS = 2  # the subspace need only be roughly the best
PRUNING_LEAST_INSIDE = 0.6  # with less of the atoms' squares in the subspace, few are ruled out
PRUNING_MOST_LEFT = 1 / 4  # measuring more of the atoms singly is slower than the full product

# Seeding, and moves out of local optima
SEEDING_TABLE_SPEED_UP = 4  # of one product for all distances, over the same work in thin ones
SEEDING_TABLE_ROWS = 1500  # limits the memory for all those distances
SPLIT_ROUNDS = 4  # of 2-means, enough to tell what splitting a cluster would gain
MOVE_NOISE = 0.2  # log-normal, on gains and costs, so that random moves differ but stay likely
MERGE_MOST_GAINED = 0.1  # share of its weight that a cluster can take in and barely move
DISTANCE_TILE_ENTRIES = 2**20  # limits the memory for the distances among atoms

# Encoders and updates
ACTIVE_SET_WARM_SWEEPS = 10  # of coordinate descent, after which few atoms enter or leave
GRADIENT_MOST_STEPS = 20_000  # only nearly dependent atoms need more
GRADIENT_STEPS_PER_CHECK = 8  # a check costs about as much as a step
GRADIENT_FLAT_SLOPE, GRADIENT_DUALITY_GAP = 1e-10, 1e-8  # either, relative, settles a code
GRADIENT_EFFORT, LP_BALL_EFFORT = 20, 200  # their time, in that of an active-set method
ATOM_SWEEPS = 2  # the codes change next, so an exact update would be wasted
EIGEN_SUBSET_SHARE = 1 / 4  # for more of the eigenpairs, finding them all is faster

# What stands in for the rows of earlier fits
GROUP_HALVINGS = 3  # of each cluster, so that later centres can share it out in new ways
GROUP_LLOYD_ROUNDS = 3  # a rough halving is enough
GROUP_MOST_NUMBERS = 2**21  # the groups' means must not dwarf a model that is already large
GROUP_LARGEST_SHARE = 1 / 8  # a row that makes up more of a mean would show through it
STAND_IN_MATCHING_ROUNDS = 30  # between the old codes' moments and the codebook
STAND_IN_SHRINKAGE = 0.15  # of the usual coefficient, that a penalty takes in each such round
STAND_IN_UNSHRINKING_ROUNDS = 3  # enough for the rows to be encoded to about their codes
STAND_IN_OVERSHOOT = 0.75  # the guessed share of the loss that is due to a bound, if all meet it
RENUMBERING_ROWS = 256  # enough to show that reordered atoms fit worse

# Kernels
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
GRAM_ENTRY_OVERHEAD = 32  # the fixed cost of an entry, in columns
GRAM_TILE_ROWS = 528  # a tile of twice as many columns stays in the cache
GRAM_TILE_MOST_WIDENING = 4  # few rows make short tiles, which may then be wider


def seeding_candidates(n_atoms: int, work_each: int) -> int:
    """scikit-learn's number for k-means++, or more where their multiply-adds cost nothing."""
    return max(2 + int(log(n_atoms)), min(2**22 // (work_each + 1), 16))


def atom_sweeps(work_each: int) -> int:
    """Where sweeps cost nothing beside the rest of a step, more of them save steps."""
    return min(max(2**16 // work_each, ATOM_SWEEPS), 32)


def stand_in_rows(n_atoms: int, width: int) -> int:
    """New atoms overfit few stand-ins. Wide ones are costly, and need only have the moments."""
    return min(max(32 * n_atoms, 1024), max(2**20 // width, 4 * n_atoms))
