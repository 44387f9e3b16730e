"""Join frames into one graph, with torch-geometric."""

from torch import Tensor
from torch_geometric.data import Batch, Data


def join(frames: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the tensors, shift `edge_index`, and add `batch`, the frame of each atom."""
    graphs = [Data.from_dict({**frame, "num_nodes": len(frame["numbers"])}) for frame in frames]
    return Batch.from_data_list(graphs).to_dict()
