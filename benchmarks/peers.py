"""NequIP's and Allegro's own models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor, nn

if TYPE_CHECKING:  # MACE's environment cannot import it
    from mlip_muon.potential import ModelConfig


def build(builder: Any, elements: Sequence[int], cutoff: float, **options: Any) -> nn.Module:
    from nequip.utils.global_state import set_global_state

    set_global_state()
    defaults = {"seed": 0, "avg_num_neighbors": 20.0}
    defaults |= {"per_type_energy_scales": 1.0, "per_type_energy_shifts": 0.0}
    names = [chemical_symbols[z] for z in elements]
    model = builder(model_dtype="float32", type_names=names, r_max=cutoff, **defaults | options)
    torch.set_default_dtype(torch.float32)  # NequIP made it float64
    return model


def nequip_like(config: "ModelConfig", elements: Sequence[int], **options: Any) -> nn.Module:
    """NequIP at the architecture of one of our potentials."""
    from nequip.model import NequIPGNNModel

    return build(
        NequIPGNNModel,
        elements,
        config.cutoff,
        num_layers=config.layers,
        l_max=config.l_max,
        parity=False,
        num_features=config.width,
        num_bessels=config.radial_basis,
        radial_mlp_depth=config.radial_depth,
        radial_mlp_width=config.radial_width,
        **options,
    )


def timing_peer(config: "ModelConfig", elements: Sequence[int], **options: Any) -> nn.Module:
    """With one embedding channel an element, its self-connection is as small as ours.

    Its first layer is then smaller than ours, so the comparison leans its way.
    """
    return nequip_like(config, elements, type_embed_num_features=len(elements), **options)


def in_float32(optimizer: Any) -> Any:
    """NequIP's Muon without its cast to bfloat16, which a CPU may have to emulate."""
    optimizer.step = patch.object(Tensor, "bfloat16", Tensor.float)(optimizer.step)
    return optimizer


def uncompiled(optimizer: Any) -> Any:
    """One of heavyball's, which would otherwise compile for minutes, once for each shape."""
    optimizer.step = patch("heavyball.utils.compile_mode", None)(optimizer.step)
    return optimizer


def transforms(elements: Sequence[int], cutoff: float) -> list[Any]:
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform

    names = [chemical_symbols[z] for z in elements]
    mapper = ChemicalSpeciesToAtomTypeMapper(names, {name: name for name in names})
    return [mapper, NeighborListTransform(r_max=cutoff)]


def nequip_batch(frames: list[Atoms], elements: Sequence[int], cutoff: float) -> dict[str, Tensor]:
    from nequip.data import AtomicDataDict, from_ase

    mapper, neighbours = transforms(elements, cutoff)
    torch.set_default_dtype(torch.float64)
    batch = AtomicDataDict.batched_from_list([neighbours(mapper(from_ase(x))) for x in frames])
    torch.set_default_dtype(torch.float32)
    return batch
