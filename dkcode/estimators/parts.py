"""Codebooks, operator classes and kernel functions in model files: names and numbers, no code."""

from dataclasses import dataclass, is_dataclass
from numbers import Real
from typing import Any, NoReturn
from zlib import crc32

import numpy as np

from dkcode import codebooks, operators
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.operators import OperatorClass

_OWN = "own:"
_BUILT_IN: dict[str, dict[str, Any]] = {
    role: {name: kind for name, kind in vars(module).items() if is_dataclass(kind)}
    for role, module in (("codebook", codebooks), ("operators", operators))
}


@dataclass
class AbsentPart(Codebook, OperatorClass):
    """Stands for a user's own code in a model that was loaded without it."""

    role: str
    description: dict[str, Any]

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"This model was fitted with {part_text(self.role, self.description)}, whose code is "
            f"not in the file. In Python, pass it in: dkcode.load(path, {self.role}=...)."
        )

    encode = project = refuse


def describe_part(role: str, part: Any) -> dict[str, Any]:
    """Return the part's class under `role`, and each number or array as `role__name`."""
    if isinstance(part, AbsentPart):
        return part.description
    name = getattr(part, "__name__", type(part).__name__)
    if _BUILT_IN.get(role, {}).get(name) is not type(part):
        name = _OWN + name
    held = getattr(part, "__dict__", {}) | getattr(part, "keywords", {})
    public = {key: value for key, value in held.items() if not key.startswith("_")}
    return {role: name} | {f"{role}__{key}": v for key, v in public.items() if _is_numeric(v)}


def code_checksum(function: Any) -> int:
    """Tells apart functions of one name, by their instructions and the numbers that they hold."""
    if (code := getattr(function, "__code__", None)) is None:
        return 0
    held = [*code.co_consts, *(function.__defaults__ or ())]
    held += [cell.cell_contents for cell in function.__closure__ or ()]
    held += [function.__globals__.get(name) for name in code.co_names]
    numbers = list(filter(_is_numeric, held))
    return crc32(code.co_code + repr((code.co_names, numbers)).encode())


def restore_part(role: str, settings: dict[str, Any], given: Any) -> Any:
    """Take a part's description out of `settings`, and return the part."""
    saved = {key: settings.pop(key) for key in list(settings) if key.split("__")[0] == role}
    if given is not None:
        found = describe_part(role, given)
        if set(found) != set(saved) or any(not np.array_equal(found[k], saved[k]) for k in saved):
            fitted = part_text(role, saved) if saved.get(role) else f"no {role} of your own"
            raise ValueError(f"This model was fitted with {fitted}, not {part_text(role, found)}.")
        return given
    if saved[role] is None or (role == "kernel" and not saved[role].startswith(_OWN)):
        return saved[role]
    if saved[role] not in _BUILT_IN.get(role, {}):
        return AbsentPart(role, saved)
    return _BUILT_IN[role][saved[role]](**_arguments(role, saved))


def part_text(role: str, description: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value}" for key, value in _arguments(role, description).items())
    return f"{description[role].removeprefix(_OWN)}({arguments})"


def _arguments(role: str, description: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(f"{role}__"): v for key, v in description.items() if key != role}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
