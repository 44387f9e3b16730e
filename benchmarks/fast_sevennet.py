"""SevenNet with our CPU kernel in its convolutions: the same numbers, several times sooner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from ase import Atoms
from e3nn import o3
from torch import Tensor, nn

from mlip_muon.nn import fused


def load(name: str = "7net-0") -> nn.Module:
    """It takes the result of `batch`, which has one edge for each pair."""
    from sevenn.nn.convolution import IrrepsConvolution
    from sevenn.util import load_checkpoint

    model = load_checkpoint(name).build_model()
    model.set_is_batch_data(True)
    for layer in model.children():
        if isinstance(layer, IrrepsConvolution):
            kernels = [_kernel(layer.convolution, path) for path in layer.convolution.instructions]
            layer.forward = partial(_convolve, layer, kernels)
    return model


def batch(frames: Sequence[Atoms], cutoff: float) -> Any:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    graphs = [AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(x, cutoff)) for x in frames]
    data = Batch.from_data_list(graphs)
    # An edge and its reverse lie on opposite sides of any plane that neither lies in.
    is_kept = data["edge_vec"].double() @ torch.tensor([1, 2**-0.5, torch.pi]).double() > 0
    data["edge_vec"], data["edge_index"] = data["edge_vec"][is_kept], data["edge_index"][:, is_kept]
    return data


def _kernel(product: Any, path: Any) -> str:
    irreps = product.irreps_in1[path.i_in1], product.irreps_in2[path.i_in2]
    degrees = (*(x.ir.l for x in irreps), product.irreps_out[path.i_out].ir.l)
    table = path.path_weight * o3.wigner_3j(*degrees, dtype=torch.float64)
    return fused.build([degrees], [table], irreps[0].mul, product.irreps_in2.lmax, torch.float32)


def _convolve(layer: Any, kernels: list[str], data: Any) -> Any:
    product, pairs = layer.convolution, data["edge_index"].T
    features = [
        nn.functional.pad(data[layer.key_x][:, at].unflatten(1, (mul, -1)).mT, (0, 0, ir.l**2, 0))
        for at, (mul, ir) in zip(product.irreps_in1.slices(), product.irreps_in1, strict=True)
    ]
    widths = [features[path.i_in1].shape[2] for path in product.instructions]
    weights = layer.weight_nn(data[layer.key_weight_input]).split(widths, 1)
    sums: dict[int, Tensor] = {}
    for path, kernel, weight in zip(product.instructions, kernels, weights, strict=True):
        flat = fused.convolve(kernel, pairs, features[path.i_in1], data[layer.key_filter], weight)
        sums[path.i_out] = flat.unflatten(1, (-1, weight.shape[1])).mT.flatten(1)
    data[layer.key_x] = torch.cat([sums[k] for k in sorted(sums)], 1) / layer.denominator
    return data
