"""The stages of a fit by alternation: sample, seed, train, refine, score."""

from functools import partial

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.partial_reads import share_to_read
from dkcode.fitting.problem import Problem, Problems, Solution, Trained
from dkcode.fitting.refining import refine
from dkcode.fitting.scoring import BestSoFar, score
from dkcode.fitting.step import State
from dkcode.fitting.training import seed, train
from dkcode.runtime import Blocks, Drawn, Observer, Run, Sample, draw_sample, ignore


def solve(
    problems: Problems, blocks: Blocks, run: Run, sample: Drawn | None = None
) -> list[Solution]:
    """A fit that runs out of time, or is interrupted, returns its best so far."""
    largest, best = problems[-1], BestSoFar(problems, blocks, run)

    def on_sample(run: Run) -> list[list[Trained]]:
        if not largest.needs_sample:
            return [[Trained(State.at(largest.given_atoms(blocks.source.dtype)))]]
        drawn = sample or draw(largest, blocks, run)
        best.note_sample(drawn)
        return starts_of(problems, drawn, run, best.offer)

    def stages() -> list[Solution]:
        starts = run.stage("starts").once(on_sample)
        for number, each in enumerate(zip(*starts, strict=True)):  # several, if none was trained
            own = run.part(f"start {number}")
            states = refine(problems, each, blocks, own, best.offer)
            if largest.stages.share < 1:  # the budget has no room for a pass
                return best.estimates(states)
            best.finished.append(score(problems, states, blocks, own))
        return best.fits()

    with one_blas_thread():
        return run.clock.best_effort(stages)


def draw(problem: Problem, blocks: Blocks, run: Run) -> Drawn:
    share = share_to_read(blocks, problem.stages.share, tuning.TIME_TO_SAMPLE, run)
    return draw_sample(blocks, run, share)


def starts_of(
    problems: Problems, sample: Drawn, run: Run, observe: Observer = ignore
) -> list[list[Trained]]:
    """Seed and train each problem, where the sample lies."""
    return sample.visit(partial(_seed_and_train, problems), run.named("train"), observe)


def _seed_and_train(
    problems: Problems, sample: Sample, run: Run, observe: Observer
) -> list[list[Trained]]:
    trainers = (
        problem.stages.trainer(problem, sample, run.part(f"fit {number}"), observe)
        for number, problem in enumerate(problems)
    )
    return [train(trainer, seed(trainer)) for trainer in trainers]
