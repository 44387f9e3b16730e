"""SevenNet's layers, where they are not e3nn's."""

from typing import Any

from mlip_muon.optim.structure.layouts.e3nn import element_table
from mlip_muon.optim.structure.layouts.registry import (
    BASIS,
    NORM,
    RESCALE,
    Layout,
    layout_of,
    no_matrices,
)


@layout_of("sevenn.AtomGraphSequential")
def _model(module: Any) -> dict[str, Layout]:
    """The embedding is of the same class as the hidden maps. Only its place tells it apart."""
    return {
        f"{name}.linear.weight": element_table(child.linear)
        for name, child in module.named_children()
        if name.endswith("onehot_to_feature_x")
    }


@layout_of("sevenn.IrrepsConvolution", "sevenn.IrrepsScatterGatterFusedConvolution")
def _convolution(module: Any) -> dict[str, Layout]:
    return {"denominator": NORM}


no_matrices(BASIS, "sevenn.BesselBasis")
no_matrices(RESCALE, *(f"sevenn.{x}Rescale" for x in ("", "SpeciesWise", "ModalWise")))
