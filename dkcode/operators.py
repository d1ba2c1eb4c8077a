"""Operator classes for `CodingScheme`, and the base for your own."""

from dkcode.maths.operators import (
    AcuteAtoms,
    BoundedAtoms,
    FreeAtoms,
    FreeNonNegativeAtoms,
    NonNegativeAtoms,
    OperatorClass,
    OrthonormalAtoms,
    UnitAtoms,
)

__all__ = [
    "AcuteAtoms",
    "BoundedAtoms",
    "FreeAtoms",
    "FreeNonNegativeAtoms",
    "NonNegativeAtoms",
    "OperatorClass",
    "OrthonormalAtoms",
    "UnitAtoms",
]
