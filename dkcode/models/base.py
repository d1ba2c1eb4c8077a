"""What every fitted model provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from dkcode.io.sources import Source
from dkcode.maths.codebooks.named import OneHot
from dkcode.matrices import Block, Rows
from dkcode.runtime import Demand, Prepare


@dataclass(frozen=True)
class Model(ABC):
    """A portable value, whose methods run inside tasks. `applying.py` runs them on all rows."""

    #: Whether it has `labels`. Its codes are then the distances to the centres.
    is_clustering: ClassVar[bool] = False
    atoms: Any
    #: Refuses rows that the model cannot take.
    check: Prepare = field(default=None, kw_only=True)

    @property
    def n_atoms(self) -> int:
        return len(self.atoms)

    @property
    def prepare(self) -> Prepare:
        """Makes a block what the fit saw."""
        return self.check

    @abstractmethod
    def encode(self, block: Block) -> Rows:
        """Return each row's code, shape (m, K), in the rows' type."""

    @abstractmethod
    def errors(self, block: Block) -> np.ndarray:
        """Return each row's squared error."""

    def decode(self, codes: Block) -> np.ndarray:
        raise TypeError("A reconstruction in a kernel's space is not a row.")

    def labels(self, block: Block) -> np.ndarray:
        """Return each row's cluster. A model that does not cluster has only one."""
        return np.zeros(len(block.weights), np.int32)

    def labels_and_errors(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        return self.labels(block), self.precise().errors(block)

    def total_score(self, block: Block) -> float:
        """Return the weighted sum of the rows' scores, of which higher is better."""
        return -(block.weights @ self.errors(block))

    def precise(self) -> Self:
        """The same model, with errors as precise as the rows' type allows."""
        return self

    def require_distances(self) -> None:  # noqa: B027
        """Refuse, before any read, if errors cannot be measured."""

    def no_codes(self, dtype: np.dtype) -> Rows:
        return np.empty((0, self.n_atoms), dtype)

    def demand(self, rows: Source, row_bytes: int) -> Demand:
        n_atoms, width = self.atoms.shape
        row_work = OneHot().row_work(n_atoms, rows.row_entries)
        return Demand(row_work, row_bytes, task_bytes=OneHot().scratch_bytes(n_atoms, width))

    # The float64 numbers that a row takes on its way through each method.

    def error_scratch(self, rows: Source) -> int:
        return 0

    def encoding_scratch(self, rows: Source) -> int:
        return self.error_scratch(rows)

    def decoding_scratch(self, rows: Source) -> int:
        return 0
