"""Numbers of the encoders."""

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
