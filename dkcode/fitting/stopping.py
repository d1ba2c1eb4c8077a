"""Rules that say, after a round, whether a fit has converged."""

import numpy as np

from dkcode.fitting.step import State


def levelled_off(tol: float, state: State) -> bool:
    """Whether the round's move of the atoms was worth at most `tol` of the loss."""
    statistics, shift = state.statistics, state.shift
    worth = np.vdot(statistics.absorbed(shift), shift)
    return bool(worth <= tol * statistics.loss or not statistics.loss)


def stopped_falling(tol: float, state: State, patience: int = 1) -> bool:
    """Whether the last `patience` rounds lowered the loss by at most `tol` of it, each."""
    earlier, recent = state.losses[:-patience], state.losses[-patience:]
    if not recent[-1]:
        return True
    if earlier:
        return min(earlier) - min(recent) <= patience * tol * min(recent)
    # New codes gain about as much again as the move of the atoms did.
    return len(recent) == 1 and all(state.statistics.usage) and levelled_off(tol / 2, state)


def barely_moved(tol: float, state: State) -> bool:
    """scikit-learn's rule: the squared shift is at most `tol` times the mean column variance."""
    statistics, shift = state.statistics, state.shift
    atoms, shares = state.atoms.astype(np.float64), statistics.usage / statistics.weight
    within = max(statistics.mean_loss - shares @ np.square(shift).sum(axis=1), 0)
    variance = within + shares @ np.square(atoms - shares @ atoms).sum(axis=1)
    rounding = 1e-30 * np.vdot(atoms, atoms) + 1e-26 * statistics.mean_loss
    return bool(np.vdot(shift, shift) <= tol * variance / atoms.shape[1] + rounding)
