"""Each package's model, with one way to call them all. Imports are late: MACE has its own e3nn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor, nn

CUTOFF = 5.0  # Å


class Network(NamedTuple):
    model: nn.Module
    batch: Callable[[Sequence[Atoms]], Any]
    # (model, batch) -> energies, forces and stress, which have their graph in training mode
    predict: Callable[[Any, Any], list[Tensor]]


def sevennet(name: str = "7net-0") -> Network:
    from sevenn.util import load_checkpoint

    return of_sevennet(load_checkpoint(name).build_model())


def of_sevennet(model: Any) -> Network:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    def batch(frames: Sequence[Atoms]) -> Any:
        graphs = (unlabeled_atoms_to_graph(x, model.cutoff) for x in frames)
        return Batch.from_data_list([*map(AtomGraphData.from_numpy_dict, graphs)])

    def predict(model: Any, batch: Any) -> list[Tensor]:
        found = model(batch.clone())
        return [found[f"inferred_{x}"] for x in ("total_energy", "force", "stress")]

    model.set_is_batch_data(True)
    return Network(model, batch, predict)


def nequip(symbols: Sequence[str], **options: Any) -> Network:
    """A `preset`, or the options of `NequIPGNNModel`."""
    from nequip.data import AtomicDataDict, from_ase
    from nequip.integrations.utils import basic_transforms
    from nequip.model import NequIPGNNModel, PresetNequIPGNNModel
    from nequip.utils.global_state import set_global_state

    dtype = torch.get_default_dtype()
    set_global_state()
    names = list(symbols)
    build = PresetNequIPGNNModel if "preset" in options else NequIPGNNModel
    stated = {"seed": 0, "model_dtype": "float32", "r_max": CUTOFF, "avg_num_neighbors": 20.0}
    model = build(type_names=names, **stated | options)
    transforms = basic_transforms(model.metadata, CUTOFF, names, {x: x for x in names})
    torch.set_default_dtype(dtype)

    def batch(frames: Sequence[Atoms]) -> Any:
        torch.set_default_dtype(torch.float64)
        graphs = [from_ase(x.copy()) for x in frames]
        for transform in transforms:
            graphs = [*map(transform, graphs)]
        torch.set_default_dtype(dtype)
        return AtomicDataDict.batched_from_list(graphs)

    def predict(model: Any, batch: Any) -> list[Tensor]:
        found = model({key: x.clone() for key, x in batch.items()})
        return [found[x] for x in ("total_energy", "forces", "stress") if x in found]

    return Network(model, batch, predict)


def mace(
    numbers: Sequence[int],
    irreps: str = "128x0e+128x1o",
    blocks: Sequence[str] = (
        "RealAgnosticInteractionBlock",
        "RealAgnosticResidualInteractionBlock",
    ),
    **options: Any,
) -> Network:
    """`mace_run_train`'s defaults, in torch's default dtype."""
    from mace import data, modules, tools

    from e3nn import o3  # isort: skip (MACE first lets the old e3nn load its constants)

    stated = {"max_ell": 3, "correlation": 3, "num_interactions": 2, "use_reduced_cg": False}
    model = modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        interaction_cls_first=modules.interaction_classes[blocks[0]],
        interaction_cls=modules.interaction_classes[blocks[1]],
        num_elements=len(numbers),
        hidden_irreps=o3.Irreps(irreps),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(numbers)),
        avg_num_neighbors=20.0,
        atomic_numbers=list(numbers),
        gate=nn.functional.silu,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        **stated | options,
    )
    table = tools.AtomicNumberTable(list(numbers))

    def batch(frames: Sequence[Atoms]) -> Any:
        graphs = [
            data.AtomicData.from_config(data.config_from_atoms(x), table, CUTOFF) for x in frames
        ]
        return tools.torch_geometric.Batch.from_data_list(graphs)

    def predict(model: Any, batch: Any) -> list[Tensor]:
        found = model(batch.clone().to_dict(), training=model.training, compute_stress=True)
        return [found[x] for x in ("energy", "forces", "stress")]

    return Network(model, batch, predict)
