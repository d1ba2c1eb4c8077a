"""Numbers of the encoders."""

GRADIENT_MOST_STEPS = 20_000  # only nearly dependent atoms need more
GRADIENT_STEPS_PER_CHECK = 8  # a check costs about as much as a step
GRADIENT_FLAT_SLOPE, GRADIENT_DUALITY_GAP = 1e-10, 1e-8  # either, relative, settles a code
GRADIENT_EFFORT, LP_BALL_EFFORT = 20, 200  # their time, in that of an active-set method
