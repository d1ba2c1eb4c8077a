"""The general estimator, of which the named ones are presets."""

from dataclasses import dataclass
from typing import Any

from dkcode.estimators.parts import AbsentPart, describe_part
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.io.sources import Source
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.codebooks.named import Linear
from dkcode.maths.objectives import Objective, objective_of
from dkcode.maths.operators import BoundedAtoms, OperatorClass


@dataclass(eq=False, repr=False, kw_only=True)
class CodingScheme(SchemeEstimator):
    """Fit atoms from an operator class, with codes from a codebook.

    Parameters
    ----------
    n_components : int, optional
        K. By default, the number of atoms in `init`, or else of columns.
    codebook : Codebook, optional
        One from `dkcode.codebooks`, or your own. By default `Linear()`.
    operators : OperatorClass, optional
        One from `dkcode.operators`, or your own. By default `BoundedAtoms()`.
    {shared}
    """

    _saved_as = "CodingScheme"

    codebook: Codebook | None = None
    operators: OperatorClass | None = None

    def _objective(self) -> Objective:
        objective = objective_of(
            Linear() if self.codebook is None else self.codebook,
            BoundedAtoms() if self.operators is None else self.operators,
        )
        for name, base in (("codebook", Codebook), ("operators", OperatorClass)):
            if not isinstance(part := getattr(objective, name), base):
                kind = f"dkcode.{name.rstrip('s')}s.{base.__name__}"
                raise TypeError(f"{name} must be an instance of {kind}, not {part!r}.")
        return objective

    def _require_rows_like(self, rows: Source) -> None:
        if isinstance(self.codebook, AbsentPart):  # now, and not when a lazy result is computed
            self.codebook.refuse()

    def _saved_parameters(self) -> dict[str, Any]:
        settings = super()._saved_parameters()
        for name in ("codebook", "operators"):
            if settings[name] is not None:
                settings |= describe_part(name, settings[name])
        return settings
