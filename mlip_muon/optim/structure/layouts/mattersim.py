"""MatterSim's layers, where they are not torch's."""

from typing import Any

from mlip_muon.optim.structure.layouts.registry import Embedding, Layout, layout_of, layouts_of


@layout_of("mattersim.M3Gnet")
def _m3gnet(module: Any) -> dict[str, Layout]:
    name = "atom_embedding.mlp.0.linear"  # its input is a one-hot
    blocks = layouts_of(module.get_submodule(name))["weight"].blocks
    return {f"{name}.weight": Embedding("embedding", blocks, on_request=True)}
