"""Join frames into one graph, with torch-geometric."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.collate import collate


def join_pairs(pairs: Sequence[np.ndarray], atoms: Sequence[int]) -> Tensor:
    """Each frame's [pairs, 2] and its number of atoms -> [all pairs, 2], of the batch's atoms.

    Only the indices go through torch-geometric, which takes as long for any other attribute.
    """
    graphs = [
        Data(edge_index=torch.from_numpy(indices.T), num_nodes=count)
        for indices, count in zip(pairs, atoms, strict=True)
    ]
    return collate(Data, graphs, add_batch=False)[0].edge_index.T.contiguous()
