"""The layers of `torch.nn`."""

from typing import Any

from mlip_muon.optim._torch import BATCH_NORMS
from mlip_muon.optim.structure.blocks import Block
from mlip_muon.optim.structure.layouts.registry import (
    BIAS,
    NORM,
    Embedding,
    Layout,
    layout_of,
    no_matrices,
)


@layout_of("torch.nn.Linear")
def _torch_linear(module: Any) -> dict[str, Layout]:
    block = Block.dense(module.in_features, module.out_features, transposed=True)
    return {"weight": Layout("linear layer", [block]), "bias": BIAS}


@layout_of("torch.nn.Embedding", "torch.nn.EmbeddingBag")
def _embedding(module: Any) -> dict[str, Layout]:
    return {"weight": Embedding("embedding", [Block.dense(*module.weight.shape)], on_request=True)}


@layout_of("torch.nn.MultiheadAttention")
def _attention(module: Any) -> dict[str, Layout]:
    width, reason = module.embed_dim, "attention's queries, keys and values"
    packed = [Block.dense(width, width, k * width**2, transposed=True) for k in range(3)]
    apart = {
        f"{name}_proj_weight": Layout(reason, [Block.dense(inputs, width, transposed=True)])
        for name, inputs in zip("qkv", (width, module.kdim, module.vdim), strict=True)
    }
    biases = dict.fromkeys(("in_proj_bias", "bias_k", "bias_v"), BIAS)
    return {"in_proj_weight": Layout(reason, packed), **apart, **biases}


no_matrices(
    NORM,
    *(f"torch.nn.{name}" for name in ("LayerNorm", "RMSNorm", "GroupNorm")),
    BATCH_NORMS,
)
