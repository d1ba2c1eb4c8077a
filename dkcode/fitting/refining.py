"""The stage that passes over all rows, from where the sample left off."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, inf

from dkcode.fitting.problem import Problems, Trained
from dkcode.fitting.step import Alternation, State, alternate, reader, stopped_falling
from dkcode.runtime import Blocks, Run


def refine(
    problems: Problems, starts: Sequence[Trained], blocks: Blocks, run: Run, offer: Callable
) -> list[State]:
    """`offer` sees each state that could serve as the model."""
    largest, stages, run = problems[-1], problems[-1].stages, run.stage("refine")
    states = [start.state._replace(best_atoms=None) for start in starts]
    offer(states[-1])
    is_whole = blocks.plan.sample_rows >= blocks.n_weighted
    n_wanted = stages.passes_after_whole_sample if is_whole and not largest.max_time else inf

    def report(losses: tuple[float, ...]) -> None:
        run.report(len(losses), largest.objective.reported_scale * losses[-1])

    if states[-1].losses and n_wanted == 0:  # the rounds on the sample have read every row
        for count in range(len(states[-1].losses)):
            report(states[-1].losses[: count + 1])
        tol = largest.tol
        return [s._replace(converged=s.converged or stopped_falling(tol, s)) for s in states]

    spent = max(start.spent for start in starts)
    n_left = stages.passes_left(spent, len(problems))
    if spent and n_left < 1:  # a part of a pass would know only a part of the data
        states = [s._replace(losses=s.losses[-ceil(spent - 1e-9) :]) for s in states]
        report(states[-1].losses)
        return states

    schedule = largest.schedule(blocks.source, len(blocks))
    rules = [
        Alternation(
            problem.objective,
            schedule,
            max_steps=int(n_left * schedule.steps_a_round),
            n_worst=problem.n_worst(blocks.source),
            settled=partial(stages.settled, problem.tol),
            escape=stages.escape,
            enough_rounds=n_wanted,
        )
        for problem in problems
    ]

    def observe(states: list[State]) -> None:
        furthest = max(reversed(states), key=lambda state: state.n_steps)
        if furthest.losses and rules[-1].ends_round(furthest):
            report(furthest.losses)
        if rules[-1].knows_all_rows(states[-1]):
            offer(states[-1], on_sample=False)

    return alternate(rules, [s.atoms for s in states], reader(blocks, run), run, [observe])
