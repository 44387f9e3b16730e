"""cuEquivariance's layers."""

from collections import Counter
from itertools import accumulate, product
from typing import Any

from mlip_muon.optim.structure.blocks import Block, join
from mlip_muon.optim.structure.layouts.e3nn import linear_paths, self_connection
from mlip_muon.optim.structure.layouts.registry import CONTRACTION, Layout, PerElement, layout_of


@layout_of("cuequivariance_torch.Linear")
def _cuequivariance_linear(module: Any) -> dict[str, Layout]:
    if module.weight is None:
        return {}
    classes, size = module.weight.shape
    blocks = [
        b._replace(shape=(classes, *b.shape[1:]), strides=(size * (classes > 1), *b.strides[1:]))
        for b in join(linear_paths(module))
    ]
    return {"weight": Layout("equivariant linear map", blocks)}


@layout_of("cuequivariance_torch.FullyConnectedTensorProduct")
def _cuequivariance_tensor_product(module: Any) -> dict[str, Layout]:
    operands = (module.irreps_in1, module.irreps_in2, module.irreps_out)
    return self_connection(
        [
            ((i, j), (o, j), (a.mul, b.mul, c.mul))
            for (i, a), (j, b), (o, c) in product(*map(enumerate, operands))
            if c.ir in a.ir * b.ir
        ]
    )


@layout_of("cuequivariance_torch.SymmetricContraction")
def _contraction(module: Any) -> dict[str, Layout]:
    """A block for each output irrep and order, each of which is a parameter in MACE under e3nn.

    They start at very different sizes, and a step is a share of its block's size.
    """
    elements, paths, channels = module.weight.shape
    runs = _symmetric_paths(module) if module.projection is None else _all_paths(module)
    blocks = [
        Block(start * channels, (elements, run, channels), (paths * channels, channels, 1))
        for start, run in zip(accumulate(runs, initial=0), runs, strict=False)
        if run
    ]
    return {"weight": PerElement(CONTRACTION.reason, blocks)}


def _symmetric_paths(module: Any) -> list[int]:
    """How many paths each block has in the reduced basis: by rising order, then by output."""
    owners = [k for k, (_, ir) in enumerate(module.irreps_out) for _ in range(ir.dim)]
    runs: list[int] = []
    for _, order in module.etp.polynomial.operations:
        outputs = {path.indices[0]: owners[path.indices[-1]] for path in order.paths}
        runs += Counter(outputs[weight] for weight in sorted(outputs)).values()
    return runs


def _all_paths(module: Any) -> list[int]:
    """Likewise in MACE's original basis: by output, then by falling order.

    It has a path for each way to couple the inputs one after the other.
    """
    inputs = [ir for _, ir in module.irreps_in]

    def ways(order: int) -> Counter[Any]:
        reached = inputs
        for _ in range(order - 1):
            reached = [ir for a, b in product(reached, inputs) for ir in a * b]
            if order == 4:  # MACE's own limit
                reached = [ir for ir in reached if ir.l <= 11 and ir.p == (-1) ** ir.l]
        return Counter(reached)

    orders = [ways(order) for order in range(module.contraction_degree, 0, -1)]
    return [found[ir] for _, ir in module.irreps_out for found in orders]
