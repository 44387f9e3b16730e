"""Auto's direction and refresh as C++ kernels, for a CPU, where the calls are the cost."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.direction import Coefficients, Direction
from mlip_muon.optim.rules.auto.recipes import Recipe
from mlip_muon.optim.rules.eigenbasis import State

DEVICES = ("cpu",)


@cache
def _library(dtype: torch.dtype) -> Any:
    """It is compiled once, and then found in torch's cache."""
    from torch._inductor.codecache import CppCodeCache

    source = f"using Real = {'double' if dtype == torch.float64 else 'float'};\n"
    source += Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    library = CppCodeCache.load(source, extra_flags=("-ffp-contract=fast",))
    library.direction.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_double]
    library.refresh.argtypes = [ctypes.c_void_p]
    return library


def _words(*items: int | Tensor | None) -> Any:
    words = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in items]
    return (ctypes.c_int64 * len(words))(*words)


def _batch(state: State) -> Any:
    assert state.momentum is not None
    return _words(*state.momentum.shape, min(torch.get_num_threads(), len(state.momentum)), *state)


def direction(
    sides: tuple[Tensor, Tensor], grad: Tensor, state: State, given: Coefficients, recipe: Recipe
) -> Direction:
    """`sides` has each matrix's rows and columns without padding. All but state is contiguous."""
    found = Direction(grad, *grad.new_zeros(3, *grad.shape[:2]).unbind())
    numbers = _words(*given, *sides, *found[1:])
    _library(grad.dtype).direction(_batch(state), grad.data_ptr(), numbers, recipe.power)
    return found


def refreshed(state: State) -> State:
    new = State._make(None if x is None else x.clone() for x in state)
    _library(state.exp_avg_sq.dtype).refresh(_batch(new))
    return new
