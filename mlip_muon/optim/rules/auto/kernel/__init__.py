"""`matrices.Batched` in C++, for a CPU, where torch's calls are the cost.

It takes one block at a time, which stays in the cache, and passes over padding and absent elements.
"""

import ctypes
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlip_muon.compiler import BuildError, load_library
from mlip_muon.optim import _torch
from mlip_muon.optim.rules.auto.matrices import Batched, Coefficients, Measures
from mlip_muon.optim.rules.auto.recipe import POWER
from mlip_muon.optim.rules.eigenbasis import SHIFT, TINY
from mlip_muon.optim.rules.rule import Blocks

DEVICES = ("cpu",)
FILES = "matrices", "block", "update", "refresh"

logger = logging.getLogger("mlip_muon")


def library(like: Tensor) -> Any:
    """For weights like these, or None where the kernel cannot run."""
    is_able = like.device.type in DEVICES and _torch.has_values(like)
    return _library(like.dtype) if is_able else None


@cache
def _library(dtype: torch.dtype) -> Any:
    source = f"using Real = {'double' if dtype == torch.float64 else 'float'};\n"
    source += f"constexpr Real POWER = {POWER}, SHIFT = {SHIFT}, TINY = {TINY};\n"
    source += "".join(Path(__file__).with_name(f"{x}.cpp").read_text("utf-8") for x in FILES)
    try:
        found = load_library(source)
    except BuildError as error:
        logger.warning("Auto takes torch's operators, which are slower than its kernel: %s", error)
        return None
    for function in found.norms, found.direction, found.finish, found.refresh:
        function.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 2, ctypes.c_void_p]
    return found


class Kernel(Batched):
    """It works in the gradient's own vector. It holds addresses, so `blocks` must keep its state.

    Args:
        like: [matrices], of the weights' dtype.
        are_mixed: For each batch, whether `write` will be given its mixing.
    """

    def __init__(self, blocks: Blocks, like: Tensor, are_mixed: Sequence[bool]) -> None:
        self._library, given = library(like), len(Coefficients._fields)
        numbers = like.new_zeros(given + len(Measures._fields) + 1, len(like))
        self._given, self._factors = numbers[:given], numbers[-1]
        self._measures = Measures(*numbers[given:-1])
        self._mixing, self._pieces, table = [], [], []
        batches = zip(blocks.states, blocks.pieces(), blocks.split(numbers), are_mixed, strict=True)
        for state, pieces, own, is_mixed in batches:
            count, elements, *padded = state.momentum.shape
            self._mixing.append(like.new_zeros(count, elements, elements) if is_mixed else None)
            tensors = *state, *own, self._mixing[-1]
            for k, (sides, its) in enumerate(pieces):  # a row is a `Block` of block.cpp
                self._pieces.append(torch.tensor(its, device="cpu"))
                addresses = [0 if x is None else x[k].data_ptr() for x in tensors]
                shape = elements, *sides, *padded, len(its)
                table.append([*shape, self._pieces[-1].data_ptr(), *addresses])
        # The largest first, so that threads end together.
        self._table = torch.tensor(sorted(table, key=lambda x: -x[0] * x[1] * x[2]), device="cpu")
        self._count = len(table)

    def _call(self, function: Any, tensor: Tensor) -> None:
        threads = min(torch.get_num_threads(), self._count)
        function(self._table.data_ptr(), self._count, threads, tensor.data_ptr())

    def read(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        self._call(self._library.norms, grad)
        return grad, self._measures.norm.clone()

    def direction(self, held: Tensor, given: Coefficients) -> tuple[Tensor, Measures]:
        torch.stack(given, out=self._given)
        self._call(self._library.direction, held)
        return held, self._measures

    def write(
        self, held: Tensor, factors: Tensor, mixing: Sequence[Tensor | None], vector: Tensor
    ) -> None:
        self._factors.copy_(factors)
        for own, given in zip(self._mixing, mixing, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
        self._call(self._library.finish, vector)

    def refresh(self, is_due: Tensor) -> None:
        self._call(self._library.refresh, is_due)
