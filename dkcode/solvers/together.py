"""The stages of a fit, for one solver or for several that share every read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from dkcode.data.blas import one_blas_thread
from dkcode.data.blocks import Blocks
from dkcode.solvers.alternation import State, stopped_falling
from dkcode.solvers.fit import Fit, SchemeSolver, Score
from dkcode.solvers.loop import iterate

# With the sampling pass and the scoring pass, a default fit reads the data at most 8 times.
_REFINING_PASSES = 6
# The slowest of several fits sets the pace, and its last passes change no comparison.
_SHARED_REFINING_PASSES = 3
_FULL_PASSES = 300


def fit_together(
    solvers: Sequence[SchemeSolver],
    blocks: Blocks,
    rng: np.random.Generator,
    report: Callable[[int, float], None],
) -> list[Fit]:
    """The solvers may differ only in K, the largest last. `report` follows that one's passes."""
    with one_blas_thread():
        sample = cache(partial(solvers[-1].draw, blocks, rng))
        starts = [solver.starts(blocks, sample, rng) for solver in solvers]
        sample.cache_clear()
        rounds = [_refine(solvers, blocks, states, report) for states in zip(*starts, strict=True)]
    return [min(fits, key=lambda fit: fit.score.total) for fits in zip(*rounds, strict=True)]


def _refine(
    solvers: Sequence[SchemeSolver],
    blocks: Blocks,
    starts: Sequence[State],
    report: Callable[[int, float], None],
) -> list[Fit]:
    settings, codebook = solvers[-1].settings, solvers[-1].scheme.codebook
    if starts[-1].losses and settings.max_iter is None and solvers[-1].is_done_on_sample(blocks):
        for iteration, loss in enumerate(starts[-1].losses, 1):
            report(iteration, loss)
        states = [
            replace(state, converged=state.converged or stopped_falling(settings.tol, 1, state))
            for state in starts
        ]
        best = [state.atoms for state in states]
    else:
        states, best = _pass_in_step(solvers, blocks, starts, report)

    def scores(atoms: Sequence[np.ndarray]) -> Sequence[Score]:
        return blocks.reduce_each(
            [s.scorer(blocks, a) for s, a in zip(solvers, atoms, strict=True)]
        )

    found = scores(atoms := [state.atoms for state in states])
    # A greedy encoder's last atoms can be worse than earlier ones.
    revised = [
        earlier if score.total / score.weight > min(state.losses, default=np.inf) else state.atoms
        for state, score, earlier in zip(states, found, best, strict=True)
    ]
    if not codebook.is_exact and any(
        new is not old for new, old in zip(revised, atoms, strict=True)
    ):
        atoms, found = revised, scores(revised)
    return [Fit(a, s, t.losses, t.converged) for a, s, t in zip(atoms, found, states, strict=True)]


def _pass_in_step(
    solvers: Sequence[SchemeSolver],
    blocks: Blocks,
    starts: Sequence[State],
    report: Callable[[int, float], None],
) -> tuple[list[State], list[np.ndarray]]:
    """Return the final states, and the atoms with which each met its lowest loss."""
    settings, schedule = solvers[-1].settings, solvers[-1].alternation(blocks).schedule
    alternations = [replace(solver.alternation(blocks), schedule=schedule) for solver in solvers]
    most = _REFINING_PASSES if len(solvers) == 1 else _SHARED_REFINING_PASSES
    most = _FULL_PASSES if settings.solver == "full" else most
    most = most if settings.max_iter is None else settings.max_iter
    best = [start.atoms for start in starts]

    def unfinished(states: list[State]) -> list[int]:
        return [i for i, s in enumerate(states) if not s.converged and len(s.losses) < most]

    def step(before: list[State]) -> list[State]:
        live, states = unfinished(before), list(before)
        batch = schedule.batch(states[live[0]].n_steps)
        summarisers = [alternations[i].summariser_at(states[i]) for i in live]
        for i, fresh in zip(live, blocks.reduce_each(summarisers, batch.blocks), strict=True):
            state = states[i] = alternations[i].advance(most, states[i], fresh)
            if state.n_steps % schedule.n_steps == 0:
                if state.losses[-1] == min(state.losses):
                    best[i] = state.earlier_atoms
                if i == live[-1]:
                    report(len(state.losses), state.losses[-1])
        return states

    first = [State(start.atoms, start.atoms) for start in starts]
    return iterate(step, first, lambda states: not unfinished(states)), best
