"""The general estimator, of which the named ones are presets."""

from typing import Any

from dkcode.estimators.base import Data
from dkcode.estimators.parts import AbsentPart, describe_part
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.step import Scheme
from dkcode.io.sources import Source
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.codebooks.named import Linear
from dkcode.maths.operators import BoundedAtoms, OperatorClass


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

    def __init__(
        self,
        n_components: int | None = None,
        *,
        codebook: Codebook | None = None,
        operators: OperatorClass | None = None,
        solver: str = "auto",
        init: Any = "k-means++",
        max_iter: float | None = None,
        tol: float = 1e-4,
        batch_size: int | None = None,
        max_time: float | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.codebook = codebook
        self.operators = operators
        self.solver = solver
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    def _scheme(self) -> Scheme:
        scheme = Scheme(
            Linear() if self.codebook is None else self.codebook,
            BoundedAtoms() if self.operators is None else self.operators,
        )
        for name, base in (("codebook", Codebook), ("operators", OperatorClass)):
            if not isinstance(part := getattr(scheme, name), base):
                raise TypeError(
                    f"{name} must be an instance of dkcode.{name.rstrip('s')}s.{base.__name__}, "
                    f"not {part!r}."
                )
        return scheme

    def _open(self, X: Data) -> Source:
        if isinstance(self.codebook, AbsentPart):  # now, and not when a lazy result is computed
            self.codebook.refuse()
        return super()._open(X)

    def _saved_parameters(self) -> dict[str, Any]:
        settings = super()._saved_parameters()
        for name in ("codebook", "operators"):
            if settings[name] is not None:
                settings |= describe_part(name, settings[name])
        return settings
