"""MACE's layers."""

from typing import Any

from mlip_muon.optim.structure.layouts.registry import (
    Embedding,
    Layout,
    PerElement,
    layout_of,
    layouts_of,
    no_matrices,
)


@layout_of("mace.LinearNodeEmbeddingBlock")
def _mace_embedding(module: Any) -> dict[str, Layout]:
    blocks = layouts_of(module.linear)["weight"].blocks
    return {"linear.weight": Embedding("embedding", blocks, on_request=True)}


no_matrices(PerElement("contraction weights, no linear map"), "mace.Contraction")
