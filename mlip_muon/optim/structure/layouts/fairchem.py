"""The layers of fairchem's UMA and eSEN."""

from typing import Any

from mlip_muon.optim.structure.blocks import Block
from mlip_muon.optim.structure.layouts.registry import BIAS, NORM, Layout, layout_of, no_matrices


@layout_of("fairchem.SO3_Linear")
def _so3_linear(module: Any) -> dict[str, Layout]:
    degrees, outputs, inputs = module.weight.shape
    blocks = [
        Block.dense(inputs, outputs, k * inputs * outputs, transposed=True) for k in range(degrees)
    ]
    return {"weight": Layout("equivariant linear map", blocks), "bias": BIAS}


@layout_of("fairchem.MOLE", "fairchem.MOLEDGL")
def _experts(module: Any) -> dict[str, Layout]:
    """The experts see the same features, so they are one block, as a self-connection's are."""
    experts, outputs, inputs = module.weights.shape
    block = Block(0, (experts, inputs, outputs), (inputs * outputs, 1, inputs))
    return {"weights": Layout("linear layer of each expert", [block]), "bias": BIAS}


no_matrices(
    NORM,
    "fairchem.EquivariantLayerNormArray",
    "fairchem.EquivariantLayerNormArraySphericalHarmonics",
    "fairchem.EquivariantRMSNormArraySphericalHarmonics",
    "fairchem.EquivariantRMSNormArraySphericalHarmonicsV2",
    "fairchem.EquivariantDegreeLayerScale",
)
