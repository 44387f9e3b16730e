"""Stand-ins for NequIP's `MuonParamGroups` and `MuonWithAuxAdam`, for existing configurations."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from mlip_muon.optim import Muon
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.structure.blocks import slice_pair

__all__ = ["MuonParamGroups", "MuonWithAuxAdam"]


def MuonParamGroups(
    model: nn.Module, muon: Mapping[str, Any], adam: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """NequIP's two groups. They go by name, as its checkpoints require; `param_groups` does not."""
    matrices: list[Tensor] = []
    rest, reshaping = [], {}
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        slices = getattr(model.get_submodule(owner), "weight_index_slices", None)
        if "layer" in name and "edge_mlp" in name and parameter.ndim == 2:
            matrices.append(parameter)
        elif "layer" in name and "conv.linear" in name and slices is not None and leaf != "bias":
            # e3nn lists its biases too, with shapes of one axis.
            reshaping[len(matrices)] = [
                pair for pair in map(slice_pair, slices) if len(pair[1]) == 2
            ]
            matrices.append(parameter)
        else:
            rest.append(parameter)
    return [
        {"params": matrices, "use_muon": True, "e3nn_reshaping": reshaping, **plain(muon)},
        {"params": rest, "use_muon": False, **plain(adam)},
    ]


class MuonWithAuxAdam(Muon):
    """`Muon` with the defaults, coefficients and shape scale of NequIP 0.19's optimizer."""

    def __init__(
        self, params: Iterable[dict[str, Any]], *, precision: str = "auto", compile: bool = False
    ) -> None:
        super().__init__(
            params,
            lr=0.02,
            momentum=0.95,
            nesterov=True,
            coefficients="jordan",
            scale="nequip",
            precision=precision,
            adam={"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10},
            compile=compile,
        )
