"""e3nn's spherical harmonics, with one product for each degree in place of dozens."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mlip_muon.acceleration.layer import Layer, drawn, require, require_same, twin


class Harmonics(Layer):
    """Each degree is linear in the last one times the vector. The matrices are fitted to e3nn."""

    kind, classes = "harmonics", ("SphericalHarmonics",)

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        degrees = module.irreps_out.ls
        require(degrees == list(range(len(degrees))), "it leaves out a degree")
        unscaled = twin(module)
        unscaled.normalize = False
        points = drawn(torch.float64, 3, 16 * len(degrees))
        points /= points.norm(dim=0)
        values = unscaled(points.T).T.split([2 * degree + 1 for degree in degrees])
        self.first = values[0][0, 0].item()
        self.matrices = [
            (higher @ torch.linalg.pinv(_outer(lower, points), rtol=1e-10))
            for lower, higher in pairwise(values)
        ]
        x = drawn(dtype, 5, 3)
        require_same(self(module, x), module(x))

    def __call__(self, module: Any, vectors: Tensor) -> Tensor:
        """[edges, 3] -> [edges, (l + 1)²]. Inside, edges come last, to fill the vector units."""
        if module.normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
        vectors = vectors.T.contiguous()
        values = [torch.full_like(vectors[:1], self.first)]
        for matrix in self.matrices:
            values.append(matrix.to(vectors.dtype) @ _outer(values[-1], vectors))
        return torch.cat(values).T.contiguous()


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(1) * b).flatten(0, 1)
