"""e3nn's layers, whose way of storing weights the other packages share."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from mlip_muon.optim.structure.blocks import Block, join
from mlip_muon.optim.structure.layouts.registry import (
    BIAS,
    NORM,
    Embedding,
    Layout,
    layout_of,
    layouts_of,
    no_matrices,
)


def linear_paths(module: Any) -> list[tuple[int, int, Block]]:
    """`weight_index_slices` will not do: it lists biases, and e3nn 0.4.4 lacks it."""
    ins, outs = ([(mul, ir) for mul, ir in x] for x in (module.irreps_in, module.irreps_out))
    if hasattr(module, "instructions"):
        pairs = [(path[0], path[1]) for path in module.instructions if path[0] >= 0]
    else:
        pairs = [(i, o) for i, a in enumerate(ins) for o, b in enumerate(outs) if a[1] == b[1]]
    paths, offset = [], 0
    for i, o in pairs:
        paths.append((i, o, Block.dense(ins[i][0], outs[o][0], offset)))
        offset += ins[i][0] * outs[o][0]
    return paths


@layout_of("e3nn.o3.Linear")
def irreps_linear(module: Any) -> dict[str, Layout]:
    *channels, size = module.weight.shape
    f_in, f_out = channels or (1, 1)  # these axes are further inputs and outputs of the same map
    paths = [
        ((x, i), (y, o), block._replace(offset=block.offset + (x * f_out + y) * size))
        for i, o, block in linear_paths(module)
        for x, y in product(range(f_in), range(f_out))
    ]
    return {"weight": Layout("equivariant linear map", join(paths)), "bias": BIAS}


def element_table(linear: Any) -> Layout:
    """Of a `Linear` whose input is a one-hot. Its pieces lie one under the other."""
    blocks = layouts_of(linear)["weight"].blocks
    if len(blocks) > 1 and all(block.corner[0] and not block.corner[1] for block in blocks[1:]):
        blocks = [Block.dense(sum(block.shape[1] for block in blocks), blocks[0].shape[2])]
    return Embedding("embedding", blocks, on_request=True)


def self_connection(paths: Sequence[tuple[Any, Any, Sequence[int]]]) -> dict[str, Layout]:
    """From (input, output, shape) of weights that are stored (input, element, output)."""
    placed, offset = [], 0
    for i, o, (inputs, elements, outputs) in paths:
        strides = (outputs, elements * outputs, 1)
        placed.append((i, o, Block(offset, (elements, inputs, outputs), strides)))
        offset += inputs * elements * outputs
    return {"weight": Layout("self-connection", join(placed), on_request=True)}


@layout_of("e3nn.o3.TensorProduct", "e3nn.o3.FullyConnectedTensorProduct")
def _tensor_product(module: Any) -> dict[str, Layout]:
    weighted = [path for path in module.instructions if path[4]]
    if any(path[3] != "uvw" for path in weighted):
        return {"weight": Layout("tensor-product gains", decay=False)}
    return self_connection([((i, j), (o, j), shape) for i, j, o, *_, shape in weighted])


@layout_of("e3nn.nn._Layer")
def input_output_layers(module: Any) -> dict[str, Layout]:
    return {
        name: Layout("linear layer", [Block.dense(*p.shape)])
        for name, p in module.named_parameters()
        if p.ndim == 2 and name.startswith("weight")
    } | {"bias": BIAS}


no_matrices(NORM, "e3nn.nn.BatchNorm")
