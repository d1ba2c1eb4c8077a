"""Operator classes for `CodingScheme`, and the base for your own."""

from dkcode.maths.operators import AcuteAtoms as AcuteAtoms
from dkcode.maths.operators import BoundedAtoms as BoundedAtoms
from dkcode.maths.operators import FreeAtoms as FreeAtoms
from dkcode.maths.operators import FreeNonNegativeAtoms as FreeNonNegativeAtoms
from dkcode.maths.operators import NonNegativeAtoms as NonNegativeAtoms
from dkcode.maths.operators import OperatorClass as OperatorClass
from dkcode.maths.operators import OrthonormalAtoms as OrthonormalAtoms
from dkcode.maths.operators import UnitAtoms as UnitAtoms
