"""What estimators share whose codes are K numbers a row, chosen by a codebook."""

from dataclasses import dataclass

from dkcode import parameters
from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.trainable import Data
from dkcode.fitting.fits import Result
from dkcode.fitting.schemes import SchemeSpec
from dkcode.models.applying import Output
from dkcode.models.dictionary import Dictionary


@dataclass(eq=False, repr=False)
class SchemeEstimator(AlternatingEstimator):
    """A subclass names its objective, and gets the shared part of its docstring from here."""

    _shared_docs = """\
solver : {"auto", "full", "minibatch"}, default="auto"
    "full" encodes all rows and updates the atoms, one pass an iteration. "minibatch" trains on
    a shuffled sample, and then streams all rows, within any budget. "auto" adds full rounds on
    the sample and a search among local optima, and streams less.
init : {"k-means++", "random"} or array of shape (n_components, n_features)
    The names say how rows are picked to be the first atoms.
max_iter : number, optional
    The most training passes: by default 300 for "full", 100 for "minibatch", which takes
    fractions, and 6 for "auto", or none after a sample that held every row. With 0, the atoms
    are those of `init`, unchanged.
tol : float, default=1e-4
    Stop when a pass lowers the objective by less than this share.
batch_size : int, optional
    Rows in a minibatch of the sample. By default it follows K and the width.
{budgets}
random_state : int, RandomState or Generator, optional
verbose : int, default=0
    Print each iteration's objective to stderr.

Attributes
----------
components_ : array of shape (n_components_, n_features)
    The atoms.
n_components_ : int
loss_ : float
    The weighted mean of all training rows' squared reconstruction errors.
objective_ : float
    What the fit minimises: `loss_`, or `loss_` / 2 plus the mean penalty if there is one.
history_ : array of shape (n_iter_,)
    The objective met during each training pass, or each last round on such a sample.
n_iter_ : int
n_passes_ : int
    Every read of the data, sampling and scoring included.
converged_ : bool
{counts}"""

    n_components: int | None = None

    def inverse_transform(self, X: Data) -> Output:
        """Return the rows that codes stand for, shape (n_rows, n_features)."""
        return self._decoded(X)

    def _has_sparse_codes(self) -> bool:
        return parameters.flag("sparse_output", getattr(self, "sparse_output", False))

    def _spec(self) -> SchemeSpec:
        n_atoms = parameters.optional_integer("n_components", self.n_components, 1) or 0
        is_sparse = self._has_sparse_codes()
        return SchemeSpec(n_atoms=n_atoms, has_sparse_codes=is_sparse, **self._fields())

    def _model(self) -> Dictionary:
        codebook, check = self._objective().codebook, self._check()
        return Dictionary(self.components_, codebook, self._has_sparse_codes(), check=check)

    def _adopt_model(self, result: Result) -> None:
        self.components_, self.n_components_ = result.model.atoms, result.model.n_atoms
        self.objective_ = result.objective
