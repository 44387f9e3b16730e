"""Auto's update and refresh as one C++ call each, for a CPU, where the calls are the cost."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import AutoOptions, Recipe
from mlip_muon.optim.rules.rule import Blocks, Step

DEVICES = ("cpu",)
FILES = "matrices", "storage", "block", "update", "refresh"


@cache
def _library(dtype: torch.dtype, is_narrow: bool) -> Any:
    """It is compiled once, and then found in torch's cache."""
    from torch._inductor.codecache import CppCodeCache

    source = f"using Real = {'double' if dtype == torch.float64 else 'float'};\n"
    source += f"struct Recipe {{ Real {', '.join(Recipe._fields)}; }};\n"
    stored = ("struct BFloat16", "struct Float16") if is_narrow else ("Real", "Real")
    source += "using Statistic = {}; using Basis = {};\n".format(*stored)
    source += "".join(Path(__file__).with_name(f"{x}.cpp").read_text("utf-8") for x in FILES)
    # With errno, a square root would take one lane at a time.
    library = CppCodeCache.load(source, extra_flags=("-ffp-contract=fast", "-fno-math-errno"))
    for function, pointers in (library.update, 4), (library.refresh, 1):
        function.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * pointers]
    return library


class Kernel:
    """It holds addresses, so the rule must keep its tensors.

    Args:
        numbers: [matrices] each, in the order of `Block` in block.cpp.
    """

    def __init__(
        self,
        blocks: Blocks,
        numbers: Sequence[Tensor],
        neighbours: Tensor | None,
        options: AutoOptions,
    ) -> None:
        is_narrow = blocks.states[0].momentum.dtype != numbers[0].dtype
        self._library, self._momentum = _library(numbers[0].dtype, is_narrow), options.momentum
        constants = [x or 0 for x in options.constants]
        self._recipe = torch.tensor(constants, dtype=numbers[0].dtype, device="cpu")
        self._pieces, table = [], []
        batches = zip(blocks.states, blocks.pieces(), *map(blocks.split, numbers), strict=True)
        for state, pieces, *own in batches:
            _, elements, *padded = state.momentum.shape
            near = (
                neighbours.data_ptr()
                if neighbours is not None and len(neighbours) == elements
                else 0
            )
            for k, (sides, its) in enumerate(pieces):
                self._pieces.append(torch.tensor(its, device="cpu"))
                addresses = [0 if x is None else x[k].data_ptr() for x in (*state, *own)]
                shape = elements, *sides, *padded, len(its)
                table.append([*shape, self._pieces[-1].data_ptr(), *addresses, near])
        # The largest first, so that threads end together.
        self._table = torch.tensor(sorted(table, key=lambda x: -x[0] * x[1] * x[2]), device="cpu")

    def _call(self, function: Any, *tensors: Tensor) -> None:
        count = len(self._table)
        threads = max(1, min(torch.get_num_threads(), count))
        function(self._table.data_ptr(), count, threads, *(x.data_ptr() for x in tensors))

    def update(self, grad: Tensor, step: Step) -> None:
        self._call(self._library.update, grad, step.rate, self._momentum, self._recipe)

    def refresh(self, is_due: Tensor) -> None:
        self._call(self._library.refresh, is_due)
