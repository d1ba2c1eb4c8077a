"""A certificate, and how it reads."""

import textwrap
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from dkcode import facts


@dataclass(frozen=True, repr=False)
class Certificate:
    """A bound on a model's expected squared error on a new row, in the data's units squared.

    Attributes
    ----------
    upper : float
    lower : float or None
        Given if the certificate is two-sided.
    empirical : float
        The mean error of the rows that were measured, after any clipping.
    gap : float
        `upper` − `empirical`.
    theorem : str
    clipped : bool
        If True, the bound is on the error with each row's share cut off at `cap`.
    cap : float
        The most that one row's error can be, or counts for.
    n_clipped : int
        The measured rows whose error was above `cap`.
    delta : float
        The chance, over the draw of the rows, that the bound is false.
    n_rows, n_passes : int
    radius : float or None
        Of the ball that holds the rows, if the bound uses one.
    rows_needed : int or None
        If the bound is trivial, about how many rows like these would bring it under `cap`.
    assumptions : tuple of str
    """

    upper: float
    lower: float | None
    empirical: float
    theorem: str
    clipped: bool
    cap: float
    n_clipped: int
    delta: float
    n_rows: int
    n_passes: int
    radius: float | None
    rows_needed: int | None
    assumptions: tuple[str, ...]

    @property
    def gap(self) -> float:
        return self.upper - self.empirical

    @property
    def is_trivial(self) -> bool:
        """Whether `upper` says no more than `cap` does."""
        return self.upper >= self.cap

    def __repr__(self) -> str:
        upper = rounded_up(self.upper)
        span = f"at most {upper}"
        if self.lower is not None:
            span = f"between {rounded_down(self.lower)} and {upper}"
        error = "squared error on a new row"
        if self.clipped:
            error += f", clipped at {rounded_down(self.cap)},"
        sentences = [
            f"With probability at least {rounded_down(100 * (1 - self.delta) + 1e-12, 10)}%, the "
            f"expected {error} is {span}.",
            f"The mean over {self.n_rows:,} rows is {self.empirical:.4g}, and the gap of "
            f"{self.gap:.3g} comes from {self.theorem}.",
        ]
        if self.clipped:
            sentences.append(
                f"Of these rows, {self.n_clipped:,} were clipped. Rare rows beyond the clip could "
                "make the unclipped error any size, unless a radius is known that no row exceeds."
            )
        if self.is_trivial:
            sentences.append(f"This is no better than the trivial bound of {self.cap:.4g}.")
        if self.rows_needed:
            sentences.append(f"About {self.rows_needed:,} rows like these would change that.")
        points = (textwrap.fill(f"- {a}", 100, subsequent_indent="  ") for a in self.assumptions)
        return "\n".join([textwrap.fill(" ".join(sentences), 100), "It assumes that:", *points])

    def as_html(self) -> str:
        claim, *_ = repr(self).split("\nIt assumes that:")
        shown = {"says": " ".join(claim.split()), "assumes": " ".join(self.assumptions)}
        return facts.as_html("Certificate", shown)

    _repr_html_ = as_html


def rounded_up(value: float) -> str:
    return f"{float(Context(4, ROUND_CEILING).create_decimal(repr(float(value)))):.4g}"


def rounded_down(value: float, digits: int = 4) -> str:
    return f"{float(Context(digits, ROUND_FLOOR).create_decimal(repr(float(value)))):.{digits}g}"
