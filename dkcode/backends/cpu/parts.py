"""Share one compiled loop among threads, without the GIL.

A loop of a minibatch lasts a millisecond or so. Waking sixteen Python threads for it takes half of
that, so they wait in compiled code, and take its parts from a board. numba's own `prange` ends the
process after a fork, or beside another thread's loop, on two of its three threading layers.
"""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dkcode import threads, tuning
from dkcode.backends.cpu.compiled import compiled, helper, machine_code
from dkcode.backends.cpu.simd import Array, routine

_WORD = ir.IntType(64)
_PART = ir.FunctionType(ir.IntType(32), [_WORD] * 4)
# A row of the board is a loop: its parts that are left and done, and whether one failed; what
# calls the routine, its address and that of its arguments; and how its range is cut.
_LEFT, _DONE, _FAILED, _CALLER, _ROUTINE, _ARGUMENTS, _N_PARTS, _LENGTH, _GRAIN = range(9)
_board = np.zeros((32, 16), np.int64)  # no two rows share a cache line
_free_rows, _work_seen = list(range(len(_board))), 0
if hasattr(os, "register_at_fork"):  # a child must not take up its parent's loops
    os.register_at_fork(after_in_child=lambda: _board.fill(0))


def in_parts(grain: int = 1, reads_all: bool = False) -> Callable[[Any], Callable[..., Any]]:
    """Compile `function(start, stop, out, ...)`, which fills that part of an array or of several.

    The result is called as `(length, work, out, ...)`, and returns `out`. A part starts at a
    multiple of `grain`, and no value may depend on the cuts. Say `reads_all` if each part must
    look at the whole input, so that more parts are more work.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., Any]:
        @wraps(function)
        def call(length: int, work: int, *arguments: Any) -> Any:
            loop, n_parts = code_for(0, length, *arguments), count_parts(-(-length // grain), work)
            if n_parts < 2:
                loop(0, length, *arguments)
            else:
                n_parts = min(n_parts, threads.available()) if reads_all else n_parts
                share(loop, (n_parts, length, grain), arguments)
            return arguments[0]

        code_for = machine_code(function, written=2)
        return call

    return decorate


def count_parts(length: int, work: int) -> int:
    global _work_seen
    _work_seen += work
    if (n_threads := threads.available()) == 1 or _work_seen < tuning.WORK_BEFORE_SHARING:
        return 1
    return min(length, work // tuning.PART_WORK, tuning.PARTS_A_THREAD * n_threads)


def share(loop: Any, cuts: tuple[int, int, int], arguments: tuple[Any, ...]) -> None:
    """`cuts` has the number of parts, the length and the grain."""
    try:
        row = _free_rows.pop()
    except IndexError:  # so many loops are running that no thread is idle
        return loop(0, cuts[1], *arguments)
    try:
        threads.stand_by(_wait_for_parts, cuts[0] - 1)
        if not _lead(_board, row, loop.address, cuts, arguments):
            raise MemoryError("A thread could not get the memory for its part of a block.")
    finally:
        _free_rows.append(row)


def _wait_for_parts(rank: int, n_wanted: np.ndarray) -> None:
    _follow(_board, rank, n_wanted, tuning.STANDBY_LOOKS)


@routine(returns=types.intp)
def _look(builder: Any, array: Array, row: Any, column: Any) -> Any:
    return builder.load_atomic(builder.gep(array.row(row), [column]), "acquire", 8)


@routine()
def _post(builder: Any, array: Array, row: Any, column: Any, value: Any) -> None:
    builder.store_atomic(value, builder.gep(array.row(row), [column]), "release", 8)


@routine(returns=types.intp)
def _add(builder: Any, array: Array, row: Any, column: Any, amount: Any) -> Any:
    """Return what was there before."""
    return builder.atomic_rmw("add", builder.gep(array.row(row), [column]), amount, "acq_rel")


@routine()
def _give_way(builder: Any) -> None:
    """Let another thread have this core, if one is waiting for it."""
    name, kind = "SwitchToThread" if os.name == "nt" else "sched_yield", ir.IntType(32)
    builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, []), name), []
    )


@routine(returns=types.int32)
def _call(builder: Any, caller: Any, code: Any, arguments: Any, start: Any, stop: Any) -> Any:
    return builder.call(
        builder.inttoptr(caller, _PART.as_pointer()), [code, arguments, start, stop]
    )


@intrinsic
def _addresses(context: Any, kinds: Any) -> Any:
    """Of a `_PART` that calls a routine with arguments of these kinds, and of the arguments."""
    pair, whole = types.UniTuple(types.intp, 2), (types.intp, types.intp, *kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        caller = ir.Function(builder.module, _PART, builder.module.get_unique_name("part"))
        caller.linkage, inner = "internal", ir.IRBuilder(caller.append_basic_block())
        (code, packed, start, stop), convention = caller.args, context.call_conv
        callee = inner.inttoptr(code, convention.get_function_type(types.none, whole).as_pointer())
        rest = cgutils.unpack_tuple(
            inner, inner.load(inner.inttoptr(packed, values[0].type.as_pointer()))
        )
        status, _ = convention.call_function(inner, callee, types.none, whole, [start, stop, *rest])
        inner.ret(inner.zext(status.is_error, _PART.return_type))
        places = caller, cgutils.alloca_once_value(builder, values[0])
        return context.make_tuple(builder, pair, [builder.ptrtoint(at, _WORD) for at in places])

    return pair(kinds), generate


@helper
def _take_part(board: np.ndarray, row: int) -> bool:
    """Whoever has drawn a part may read the row, as its loop cannot end before that part does."""
    left = _add(board, row, _LEFT, -1) if _look(board, row, _LEFT) > 0 else 0
    if left <= 0:
        return False
    n_parts, length = _look(board, row, _N_PARTS), _look(board, row, _LENGTH)
    grain, part = _look(board, row, _GRAIN), n_parts - left
    n_grains = (length + grain - 1) // grain
    start, stop = n_grains * part // n_parts * grain, n_grains * (part + 1) // n_parts * grain
    caller, code = _look(board, row, _CALLER), _look(board, row, _ROUTINE)
    if _call(caller, code, _look(board, row, _ARGUMENTS), start, min(stop, length)):
        _post(board, row, _FAILED, 1)
    _add(board, row, _DONE, 1)
    return True


@compiled
def _lead(board: np.ndarray, row: int, code: int, cuts: tuple, arguments: tuple) -> bool:
    """It takes parts too, so the loop ends even if no thread comes. Say whether all went well."""
    caller, packed = _addresses(arguments)
    for column, value in enumerate((0, 0, caller, code, packed, *cuts)):
        _post(board, row, _DONE + column, value)
    _post(board, row, _LEFT, cuts[0])
    while _look(board, row, _DONE) < cuts[0]:
        if not _take_part(board, row):
            _give_way()
    return not _look(board, row, _FAILED)


@compiled
def _follow(board: np.ndarray, rank: int, n_wanted: np.ndarray, patience: int) -> None:
    """Take parts until none has come for a while, or until this thread is wanted in Python."""
    n_looks = 0
    while n_looks < patience and _look(n_wanted, 0, 0) <= rank:
        n_looks += 1
        for row in range(len(board)):
            while _take_part(board, row):
                n_looks = 0
        _give_way()
