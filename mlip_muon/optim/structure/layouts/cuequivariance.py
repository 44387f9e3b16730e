"""cuEquivariance's layers."""

from itertools import product
from typing import Any

from mlip_muon.optim.structure.blocks import join
from mlip_muon.optim.structure.layouts.e3nn import linear_paths, plain_irreps, self_connection
from mlip_muon.optim.structure.layouts.registry import Layout, PerElement, layout_of, no_matrices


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
            ((i, j), (o, j), (a[0], b[0], c[0]))
            for (i, a), (j, b), (o, c) in product(*(enumerate(plain_irreps(x)) for x in operands))
            if abs(a[1] - b[1]) <= c[1] <= a[1] + b[1] and a[2] * b[2] == c[2]
        ]
    )


no_matrices(
    PerElement("contraction weights, no linear map"), "cuequivariance_torch.SymmetricContraction"
)
