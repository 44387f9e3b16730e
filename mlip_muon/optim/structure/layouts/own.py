"""The layers of `mlip_muon.nn`."""

from math import prod
from typing import Any

from mlip_muon.optim.structure.blocks import Block
from mlip_muon.optim.structure.layouts.e3nn import irreps_linear, self_connection
from mlip_muon.optim.structure.layouts.registry import Layout, layout_of

layout_of("mlip_muon.IrrepsLinear")(irreps_linear)


@layout_of("mlip_muon.ElementLinear")
def _element_linear(module: Any) -> dict[str, Layout]:
    return self_connection([(k, k, shape) for k, shape in enumerate(module.shapes)])


@layout_of("mlip_muon.EdgeMLP")
def _edge_mlp(module: Any) -> dict[str, Layout]:
    """From `shapes`, since scripting drops `weight_index_slices`."""
    blocks = [
        Block.dense(rows, cols, sum(map(prod, module.shapes[:k])))
        for k, (rows, cols) in enumerate(module.shapes)
    ]
    return {"weight": Layout("radial network", blocks)}
