"""Compile functions that differentiate inside, for graphs of any size.

`torch.compile` cannot differentiate twice. So the function is first traced, derivatives and all,
into plain operations with symbolic sizes, and that trace is compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from mlip_muon.data.graph import Graph

# (a module's tensors by name, tensors whose first axis varies) -> tensors
Function = Callable[[dict[str, Tensor], Sequence[Tensor]], Sequence[Tensor]]
FAR = 100.0  # Å, past any cutoff
# The compiler specialises on sizes 0 and 1, and on matrix products of up to 32 entries.
SPARE_ATOMS = 32


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def trace(function: Function, fixed: dict[str, Tensor], sized: Sequence[Tensor]) -> Any:
    """An FX module that takes the values of `fixed`, and then `sized` with any first axes."""
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    fakes = [mode.from_tensor(x.detach(), static_shapes=True) for x in fixed.values()]
    for x in sized:
        axes = [DimDynamic.DYNAMIC] + [DimDynamic.STATIC] * (x.ndim - 1)
        fakes.append(mode.from_tensor(x.clone(), symbolic_context=StatelessSymbolicContext(axes)))

    def flat(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(function(dict(zip(fixed, inputs, strict=False)), inputs[len(fixed) :]))

    table: Any = get_decompositions([torch.ops.aten.silu_backward])
    module = make_fx(flat, table, tracing_mode="symbolic")(*fakes)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


class Compiled:
    """`function`, traced and compiled at its first call. Every first axis must be 2 or more."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._compiled: Any = None

    def __call__(self, fixed: dict[str, Tensor], sized: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._compiled is None:
            module = trace(self.function, fixed, sized)
            self._compiled = torch.compile(module, fullgraph=True, dynamic=False)
        for x in sized:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        # Sizes that happen to be equal in the first batch must not be taken for one size.
        unrelated = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with torch.no_grad(), unrelated, torch._dynamo.config.patch(specialize_float=True):
            return self._compiled(*fixed.values(), *sized)


def with_spare_frame(graph: Graph) -> Graph:
    """Add a frame of lone atoms, and two pairs out of range."""
    atoms, frames = graph.numbers.shape[0], graph.volumes.shape[0]
    spare = Graph(
        graph.numbers[:1].expand(SPARE_ATOMS),
        graph.frames.new_full([SPARE_ATOMS], frames),
        graph.pairs.new_full([2, 2], atoms),
        graph.vectors.new_full([2, 3], FAR),
        graph.volumes.new_ones(1),
    )
    return Graph(*(torch.cat(parts) for parts in zip(graph, spare, strict=True)))
