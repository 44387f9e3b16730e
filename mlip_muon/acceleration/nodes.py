"""e3nn's layers on atoms, with the channels last: few operations, and no transposed copies."""

from itertools import groupby, product
from typing import Any

import torch
from torch import Tensor

from mlip_muon.acceleration.features import Features, Shapes, joined, merged, parts_of, split
from mlip_muon.acceleration.graph import Tiles, tiles_of
from mlip_muon.acceleration.layer import Layer, drawn, require, require_same


def _summed(terms: list[tuple[int, Tensor]], shapes: Shapes, like: Tensor) -> Features:
    """Of (output, term). An output that has none is zero."""
    sums: dict[int, Tensor] = {}
    for k, term in terms:
        sums[k] = sums[k] + term if k in sums else term
    atoms = like.shape[0]
    return Features(
        [sums[k] if k in sums else like.new_zeros(atoms, *x) for k, x in enumerate(shapes)]
    )


class Linear(Layer):
    """One matrix product for each irrep, however many entries e3nn has of it."""

    kind, classes = "linear maps", ("Linear",)

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        require(module.internal_weights and module.weight.ndim == 1, "its weights are not its own")
        require(module.weight_numel and not module.bias.numel(), "it has biases, or no weights")
        inputs, outputs = merged(module.irreps_in), merged(module.irreps_out)
        self.inputs, self.outputs = inputs.shapes, outputs.shapes
        places: dict[tuple[int, int], Tensor] = {}  # of each matrix's entries in the weight
        gains, start = [], 0
        for path in (x for x in module.instructions if 0 not in x.path_shape):
            (i, row), (o, column) = inputs.places[path.i_in], outputs.places[path.i_out]
            rows, columns = path.path_shape
            matrix = places.setdefault(
                (i, o), torch.full((self.inputs[i][1], self.outputs[o][1]), -1)
            )
            own = torch.arange(start, start := start + rows * columns).view(rows, columns)
            matrix[row : row + rows, column : column + columns] = own
            gains.append(torch.full([rows * columns], path.path_weight, dtype=dtype))
        order = torch.cat([x.flatten() for x in places.values()])
        require(order.min() >= 0 and len(order) == start, "it does not connect all equal irreps")
        self.order = None if torch.equal(order, torch.arange(start)) else order
        self.gains, self.paths = torch.cat(gains), list(places)
        x = drawn(dtype, 2, module.irreps_in.dim)
        require_same(self(module, x), module(x))

    def __call__(self, module: Any, x: Features | Tensor) -> Features:
        parts, weight = parts_of(x, self.inputs), module.weight * self.gains
        if self.order is not None:
            weight = weight.index_select(0, self.order)
        shapes = [(self.inputs[i][1], self.outputs[o][1]) for i, o in self.paths]
        matrices = map(Tensor.view, split(weight, [a * b for a, b in shapes], 0), shapes)
        terms = [(o, parts[i] @ w) for (i, o), w in zip(self.paths, matrices, strict=True)]
        return _summed(terms, self.outputs, parts[0])


class SelfConnection(Layer):
    """A linear map that depends on an atom's attributes, whose matrix is formed once for a tile."""

    kind, classes = "self-connections", ("FullyConnectedTensorProduct",)

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        inputs, outputs = merged(module.irreps_in1), merged(module.irreps_out)
        self.inputs, self.outputs = inputs.shapes, outputs.shapes
        self.paths = [x for x in module.instructions if 0 not in x.path_shape]
        require(module.internal_weights and self.paths, "it has no weights of its own")
        require(module.irreps_in2.lmax == 0, "its second input is not scalar")
        require(
            not any(channel for _, channel in inputs.places + outputs.places)
            and len(module.irreps_in2) == 1,
            "an irrep stands twice in a row",
        )
        self.places = [(inputs.places[x.i_in1][0], outputs.places[x.i_out][0]) for x in self.paths]
        x, attributes = (drawn(dtype, 2, x.dim) for x in (module.irreps_in1, module.irreps_in2))
        require_same(self(module, x, tiles_of(attributes, None)), module(x, attributes))

    def __call__(self, module: Any, x: Features | Tensor, tiles: Tiles) -> Features:
        parts, terms = parts_of(x, self.inputs), []
        count, size = tiles.atoms.shape
        sizes = [a * b * c for a, b, c in (path.path_shape for path in self.paths)]
        weights = split(module.weight, sizes, 0)
        for path, (i, o), weight in zip(self.paths, self.places, weights, strict=True):
            components, channels = self.inputs[i]
            # The coupling of an irrep with a scalar is the identity over √(2l + 1).
            gain = path.path_weight / components**0.5
            matrices = tiles.own(weight.view(path.path_shape).transpose(0, 1)) * gain
            rows = parts[i].index_select(0, tiles.atoms.flatten())
            mapped = rows.view(count, size * components, channels) @ matrices
            terms.append(
                (o, mapped.view(count * size, *self.outputs[o]).index_select(0, tiles.slots))
            )
        return _summed(terms, self.outputs, parts[0])


class Gate(Layer):
    kind, classes = "gates", ("Gate",)

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.inputs = merged(module.irreps_in).shapes
        owners = [k for k, (a, b) in enumerate(self.inputs) for _ in product(range(a), range(b))]
        numbers = module.sc(torch.arange(len(owners), dtype=dtype))
        scalars, gates, gated = (x.long().tolist() for x in numbers)
        # Runs of components that lie in one input, and go to one place.
        goals = {k: goal for goal, its in enumerate((scalars, gates)) for k in its}
        runs = [
            list(x) for _, x in groupby(range(len(owners)), lambda k: (owners[k], goals.get(k)))
        ]
        self.sizes = [
            [len(run) // size for run in runs if owners[run[0]] == k]
            for k, (size, _) in enumerate(self.inputs)
        ]
        starts = {run[0]: k for k, run in enumerate(runs)}
        self.scalars, self.gates, self.gated = (
            [starts[k] for k in its if k in starts] for its in (scalars, gates, gated)
        )
        require(scalars, "it has no scalars")
        x = drawn(dtype, 2, len(owners))
        require_same(self(module, x), module(x))

    def __call__(self, module: Any, x: Features | Tensor) -> Features:
        parts = zip(parts_of(x, self.inputs), self.sizes, strict=True)
        runs = [run for part, sizes in parts for run in split(part, sizes, 2)]
        outputs = _activated(module.act_scalars, [runs[k] for k in self.scalars])
        if self.gated:
            gated = [runs[k] for k in self.gated]
            gates = joined(_activated(module.act_gates, [runs[k] for k in self.gates]), 2)
            outputs += map(torch.mul, gated, split(gates, [x.shape[2] for x in gated], 2))
        return Features(outputs)


def _activated(activation: Any, parts: list[Tensor]) -> list[Tensor]:
    """e3nn's own forward narrows, whose derivative fills a tensor with zeros for each irrep."""
    pieces = split(joined(parts, 2), [count for count, _ in activation.irreps_in], 2)
    return [x if act is None else act(x) for x, act in zip(pieces, activation.acts, strict=True)]
