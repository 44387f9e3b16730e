"""The tensor product on edges, summed over each atom's neighbours."""

from typing import Any

import torch
from torch import Tensor, nn

from mlip_muon.kernels import convolution
from mlip_muon.nn.irreps import clebsch_gordan


class Convolution(nn.Module):
    """Couples a neighbour's features with the harmonics of its direction, channel by channel.

    `degrees` are the highest of the features, the harmonics and the result. A path is one
    coupling (l1, l2, l3) of them that keeps natural parity. The coefficients are saved with the
    model, which therefore does not depend on e3nn's sign conventions.
    """

    def __init__(self, width: int, degrees: tuple[int, int, int]) -> None:
        super().__init__()
        l_in, l_edge, l_out = self.degrees = degrees
        self.width = width
        self.paths = [
            (l1, l2, l3)
            for l3 in range(l_out + 1)
            for l1 in range(l_in + 1)
            for l2 in range(abs(l1 - l3), min(l1 + l3, l_edge) + 1, 2)
        ]
        self.widths_out = [width * sum(p[2] == l3 for p in self.paths) for l3 in range(l_out + 1)]
        for k, path in enumerate(self.paths):
            self.register_buffer(f"coupling_{k}", clebsch_gordan(*path).contiguous())
        self.kernel: str | None = None

    def tables(self) -> list[Tensor]:
        """[2 l1 + 1, 2 l2 + 1, 2 l3 + 1] for each path."""
        return [getattr(self, f"coupling_{k}") for k in range(len(self.paths))]

    def fuse(self, dtype: torch.dtype | None) -> None:
        """From now on, use a generated C++ kernel for this dtype on the CPU; with None, stop."""
        self.kernel, self._dtype = self._build(dtype) if dtype else None, dtype

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        if self.kernel:  # it has the coefficients in its code
            self.fuse(self._dtype)

    def _build(self, dtype: torch.dtype) -> str:
        l_in, l_edge, _ = self.degrees
        paths = []
        for k, ((l1, l2, l3), table) in enumerate(zip(self.paths, self.tables(), strict=True)):
            channel = self.width * sum(path[2] == l3 for path in self.paths[:k])
            paths.append(convolution.Path((l1, 0), (l3, channel), l2**2, self.width, table))
        inputs = [(2 * l1 + 1, self.width) for l1 in range(l_in + 1)]
        outputs = [(2 * l3 + 1, width) for l3, width in enumerate(self.widths_out)]
        return convolution.build(paths, inputs, (l_edge + 1) ** 2, outputs, dtype)

    def forward(
        self, features: list[Tensor], harmonics: Tensor, weights: Tensor, pairs: Tensor
    ) -> list[Tensor]:
        """One [atoms, 2l + 1, channels] for each degree, in and out.

        `harmonics` is [pairs, (l + 1)²], and `weights` is [pairs, paths × width].
        """
        if self.kernel is None or not weights.is_cpu:
            return self._portable(features, harmonics, weights, pairs)
        return convolution.convolve(self.kernel, pairs, features, harmonics, weights, True)

    def _portable(
        self, features: list[Tensor], harmonics: Tensor, weights: Tensor, pairs: Tensor
    ) -> list[Tensor]:
        """Edge tensors are [2, pairs, …]: the edge to a pair's first atom, then to its second."""
        receivers, senders = pairs.T.flatten(), pairs.flip(1).T.flatten()
        count, atoms = pairs.shape[0], features[0].shape[0]
        gathered = [x.index_select(0, senders).unflatten(0, (2, count)) for x in features]
        by_degree = harmonics.split([2 * l2 + 1 for l2 in range(self.degrees[1] + 1)], dim=1)
        both_ways = [torch.stack([y, -y if l2 % 2 else y]) for l2, y in enumerate(by_degree)]
        sums: list[list[Tensor]] = [[] for _ in self.widths_out]
        radial = weights.unsqueeze(1).split(self.width, dim=2)
        for (l1, l2, l3), table, weight in zip(self.paths, self.tables(), radial, strict=True):
            x = gathered[l1]
            if l2 == 0:  # the coupling is the identity
                message = x * weight
            else:
                matrix = both_ways[l2] @ table.permute(1, 2, 0).flatten(1).to(x.dtype)
                matrix = matrix.unflatten(2, (2 * l3 + 1, 2 * l1 + 1))
                message = matrix @ (x * weight) if l1 < l3 else (matrix @ x) * weight
            total = x.new_zeros(atoms, 2 * l3 + 1, self.width)
            sums[l3].append(total.index_add(0, receivers, message.flatten(0, 1)))
        return [torch.cat(parts, dim=2) for parts in sums]
