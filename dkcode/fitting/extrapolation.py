"""Full rounds that start a little beyond where the last one ended (Ang and Gillis, 2019)."""

from dataclasses import dataclass, replace

import numpy as np

from dkcode.fitting.loop import iterate
from dkcode.fitting.step import Alternation, State


@dataclass(frozen=True)
class _Leap:
    accepted: State
    start: np.ndarray
    reach: float = 0.5


def run_extrapolated(alternation: Alternation, atoms: np.ndarray, max_rounds: int) -> State:
    """The schedule must have one step a round. A round that raises the loss is taken back."""

    def step(leap: _Leap) -> _Leap:
        before = leap.accepted
        after = alternation.step(max_rounds, replace(before, atoms=leap.start))
        if before.losses and after.losses[-1] > before.losses[-1]:
            was_plain = leap.start is before.atoms
            kept = replace(before, n_steps=after.n_steps, converged=was_plain)
            return _Leap(kept, before.atoms, leap.reach / 1.5)
        beyond = after.atoms + leap.reach * bool(before.losses) * (after.atoms - before.atoms)
        start = alternation.scheme.operators.project(beyond).astype(atoms.dtype, copy=False)
        return _Leap(after, start, min(1.1 * leap.reach, 1))

    def stop(leap: _Leap) -> bool:
        return leap.accepted.converged or leap.accepted.n_steps >= max_rounds

    return iterate(step, _Leap(State(atoms, atoms), atoms), stop).accepted
