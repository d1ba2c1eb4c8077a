"""Operator classes for `CodingScheme`, and the base for your own."""

from dkcode.core.operators import (
    AcuteAtoms,
    BoundedAtoms,
    FreeAtoms,
    NonNegativeAtoms,
    OperatorClass,
    OrthonormalAtoms,
    UnitAtoms,
)

__all__ = [
    "AcuteAtoms",
    "BoundedAtoms",
    "FreeAtoms",
    "NonNegativeAtoms",
    "OperatorClass",
    "OrthonormalAtoms",
    "UnitAtoms",
]
