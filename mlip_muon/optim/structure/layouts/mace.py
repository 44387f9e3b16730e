"""MACE's layers."""

from typing import Any

from mlip_muon.optim.structure.blocks import Block
from mlip_muon.optim.structure.layouts.e3nn import element_table
from mlip_muon.optim.structure.layouts.registry import (
    CONTRACTION,
    Layout,
    layout_of,
    layouts_of,
    no_matrices,
)


def _linears(module: Any, name: str, factor: str) -> dict[str, Any]:
    """The child of that name. Under LoRA, its base and the factor on the side that matters."""
    child = getattr(module, name)
    if not hasattr(child, factor):
        return {name: child}
    return {f"{name}.{part}": getattr(child, part) for part in ("base", factor)}


def _tables(module: Any, *names: str) -> dict[str, Layout]:
    return {
        f"{path}.weight": element_table(linear)
        for name in names
        for path, linear in _linears(module, name, "lora_A").items()
    }


@layout_of("mace.LinearNodeEmbeddingBlock")
def _embedding(module: Any) -> dict[str, Layout]:
    return _tables(module, "linear")


@layout_of("mace.RealAgnosticResidualNonLinearInteractionBlock")
def _non_linear_interaction(module: Any) -> dict[str, Layout]:
    return _tables(module, "source_embedding", "target_embedding")


@layout_of(*(f"mace.{x}ReadoutBlock" for x in ("Linear", "NonLinear", "NonLinearBias")))
def _readout(module: Any) -> dict[str, Layout]:
    """Each head owns an equal run of every layer's outputs, and is absent from many batches."""
    names = [x for x in ("linear", "linear_1", "linear_mid", "linear_2") if hasattr(module, x)]
    heads, found = getattr(module, names[-1]).irreps_out.dim, {}
    for name in names if heads > 1 else ():
        for path, linear in _linears(module, name, "lora_B").items():
            whole, *more = layouts_of(linear)["weight"].blocks
            _, inputs, outputs = whole.shape
            if more or outputs % heads:  # it reads out more than scalars
                continue
            width = outputs // heads
            starts = range(0, outputs, width)
            blocks = [whole._replace(offset=at, shape=(1, inputs, width)) for at in starts]
            found[f"{path}.weight"] = Layout("readout of each head", blocks)
            biases = [Block.dense(width, 1, at) for at in starts]
            found[f"{path}.bias"] = Layout("bias", biases, decay=False)
    return found


@layout_of("mace.LoRAFCLayer")
def _lora(module: Any) -> dict[str, Layout]:
    return {
        name: Layout("LoRA factor", [Block.dense(*getattr(module, name).shape)])
        for name in ("lora_A", "lora_B")
    }


no_matrices(CONTRACTION, "mace.Contraction")
