"""The two products that have kernels. Their coefficients are taken from the model itself."""

from typing import Any

import torch
from torch import Tensor

from mlip_muon.acceleration.features import Features, merged, parts_of
from mlip_muon.acceleration.graph import Edges, Tiles, tiles_of
from mlip_muon.acceleration.layer import Layer, drawn, require, require_same
from mlip_muon.kernels import convolution, polynomial
from mlip_muon.kernels.convolution import Path, nonzero
from mlip_muon.kernels.polynomial import Monomial


class Convolution(Layer):
    """A tensor product on edges, with the sum over each atom's neighbours."""

    kind, classes, reads_buffers = "convolutions", ("TensorProduct",), True

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        paths = module.instructions
        require(
            all(
                x.connection_mode == "uvu" and x.has_weight and x.path_shape[1] == 1 for x in paths
            ),
            'it has other paths than weighted "uvu" ones with one channel of harmonics',
        )
        paths = [x for x in paths if x.path_shape[0]]
        require(paths and not module.shared_weights, "it has no weights for each edge")
        inputs, outputs = merged(module.irreps_in1), merged(module.irreps_out)
        starts = [x.start for x in module.irreps_in2.slices()]
        placed = [
            Path(
                inputs.places[x.i_in1], outputs.places[x.i_out], starts[x.i_in2], x.path_shape[0], t
            )
            for x, t in zip(paths, _tables(module, paths, dtype), strict=True)
        ]
        self.shapes = inputs.shapes
        self.odd = torch.tensor(
            [ir.l % 2 == 1 for count, ir in module.irreps_in2 for _ in range(count * ir.dim)]
        )
        self.key = convolution.build(placed, self.shapes, len(self.odd), outputs.shapes, dtype)

    def __call__(self, x: Features | Tensor, edges: Edges, weights: Tensor) -> Features:
        arguments = edges.atoms, parts_of(x, self.shapes), edges.harmonics, weights, edges.both_ways
        return Features(convolution.convolve(self.key, *arguments))


def _tables(module: Any, paths: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """The product's answers to unit vectors, in the first channel of one path at a time."""
    irreps = module.irreps_in1, module.irreps_in2, module.irreps_out
    starts = [[x.start for x in its.slices()] for its in irreps]
    rows, sizes, weight = [], [], 0
    for path in paths:
        sizes.append([its[k].ir.dim for its, k in zip(irreps, path[:3], strict=True)])
        x, y = starts[0][path.i_in1], starts[1][path.i_in2]
        rows += [(x + i, y + j, weight) for i in range(sizes[-1][0]) for j in range(sizes[-1][1])]
        weight += path.path_shape[0]
    widths = irreps[0].dim, irreps[1].dim, weight
    units = (
        torch.zeros(len(rows), n, dtype=dtype).scatter_(1, k[:, None], 1)
        for k, n in zip(torch.tensor(rows).T, widths, strict=True)
    )
    answers = module(*units).split([a * b for a, b, _ in sizes])
    return [
        answer.narrow(1, starts[2][path.i_out], size[2]).reshape(size)
        for answer, path, size in zip(answers, paths, sizes, strict=True)
    ]


def _weights(contraction: Any) -> list[Tensor]:
    """[elements, paths, channels] for each degree, from the highest down."""
    return [contraction.weights_max, *contraction.weights]


class Contraction(Layer):
    """MACE's tables are dense, over ordered factors. As monomials, a few hundred are not zero."""

    kind, package, classes, reads_buffers = "contractions", "mace", ("SymmetricContraction",), True

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.shapes = merged(module.irreps_in).shapes
        components, width = sum(x[0] for x in self.shapes), self.shapes[0][1]
        sizes = [ir.dim for _, ir in module.irreps_out]
        monomials, blocks = [], []
        for output, (size, part) in enumerate(zip(sizes, module.contractions, strict=True)):
            for degree in range(part.correlation, 0, -1):
                ordered = torch.cartesian_prod(*[torch.arange(components)] * degree).view(
                    -1, degree
                )
                factors, which = ordered.sort().values.unique(dim=0, return_inverse=True)
                dense = part.U_tensors(degree).double().reshape(size, len(ordered), -1)
                table = dense.new_zeros(size, len(factors), dense.shape[2])
                table = table.index_add(1, which, dense).to(dtype)
                is_used = nonzero(table).any(2)
                used = is_used.nonzero().tolist()
                monomials += [Monomial(output, m, tuple(factors[k].tolist())) for m, k in used]
                blocks.append(table[is_used])
        require(monomials, "it is zero")
        self.table = torch.block_diag(*blocks)  # [monomials, paths]
        self.key = polynomial.build(monomials, components, sizes, width, dtype)
        x, elements = drawn(dtype, 2, width, components), len(module.contractions[0].weights_max)
        attributes = drawn(dtype, 2, elements)
        require_same(self(module, x, tiles_of(attributes, None)), module(x, attributes))

    def __call__(self, module: Any, x: Features | Tensor, tiles: Tiles) -> Features:
        """A tensor is [atoms, channels, components], as MACE has it here."""
        x = x.mT if isinstance(x, Tensor) else torch.cat(parts_of(x, self.shapes), 1)
        own = torch.cat([tiles.own(w) for part in module.contractions for w in _weights(part)], 1)
        table = self.table.expand(own.shape[0], -1, -1)
        return Features(polynomial.evaluate(self.key, tiles.atoms, x, torch.bmm(table, own)))
