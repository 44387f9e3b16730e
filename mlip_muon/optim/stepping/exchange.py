"""Move entries between the processes that hold them and those that compute their change."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlip_muon.optim.structure.blocks import Matrix


class Holding(NamedTuple):
    local: Tensor  # what this process has of a parameter
    bounds: list[int]  # where each process's shard starts in the flat parameter, and the last ends


Claim = tuple[int, Matrix]  # the index of a holding, and a matrix in it


class Exchange:
    """For parameters of one dtype and device. `claims` has a list for each process.

    Attributes:
        held: All entries that this process holds, and then a zero.
        views: Each holding's part of `held`.
        size: Of the vector of this process's claims, each as a dense [count, inputs, outputs].
    """

    def __init__(
        self, holdings: Sequence[Holding], claims: Sequence[Sequence[Claim]], group: Any
    ) -> None:
        self.group, self.rank = group, dist.get_rank(group)
        sizes = [x.local.numel() for x in holdings]
        self.starts = list(accumulate(sizes, initial=0))
        self.held = holdings[0].local.new_zeros(self.starts[-1] + 1)
        parts = zip(self.held[:-1].split(sizes), holdings, strict=True)
        self.views = [part.view(x.local.shape) for part, x in parts]
        self.sizes = [sum(torch.Size(m.shape).numel() for _, m in its) for its in claims]
        self.size = self.sizes[self.rank]
        self._index(holdings, claims)

    def _index(self, holdings: Sequence[Holding], claims: Sequence[Sequence[Claim]]) -> None:
        raise NotImplementedError

    def collect(self, claimed: Tensor) -> None:
        """Fill the vector of this process's claims from `held`."""
        raise NotImplementedError

    def deliver(self, claimed: Tensor) -> None:
        """Fill `held` from every process's claims."""
        raise NotImplementedError

    def _joined(self, indices: Sequence[Tensor]) -> Tensor:
        small = torch.int32 if max(len(self.held), sum(self.sizes)) < 2**30 else torch.int64
        return torch.cat(
            [torch.zeros(0, dtype=small, device="cpu"), *(x.to(small) for x in indices)]
        ).to(self.held.device)


class Replicated(Exchange):
    """Every process holds all entries, and the same gradient. One collective a step."""

    def _index(self, holdings: Sequence[Holding], claims: Sequence[Sequence[Claim]]) -> None:
        own = ((matrix.positions().flatten(), self.starts[k]) for k, matrix in claims[self.rank])
        zero = len(self.held) - 1
        self.sources = self._joined([torch.where(x < 0, zero, x + start) for x, start in own])

    def collect(self, claimed: Tensor) -> None:
        torch.index_select(self.held, 0, self.sources, out=claimed)

    def deliver(self, claimed: Tensor) -> None:
        """A sum with the others' zeros. An all-gather would pad every share to the largest, which
        among many processes comes to several times the model.
        """
        self.held.zero_().index_put_((self.sources,), claimed)
        self.held[-1:].zero_()  # padding has written there
        dist.all_reduce(self.held, group=self.group)


class Sharded(Exchange):
    """Each process holds a stretch of each flat parameter. Two collectives a step."""

    def _index(self, holdings: Sequence[Holding], claims: Sequence[Sequence[Claim]]) -> None:
        sent: list[list[Tensor]] = [[] for _ in claims]
        received: list[list[Tensor]] = [[] for _ in claims]
        for rank, its in enumerate(claims):
            at = 0
            for k, matrix in its:
                local, bounds = matrix.positions().flatten(), holdings[k].bounds
                low, high = bounds[self.rank : self.rank + 2]
                sent[rank].append(local[(low <= local) & (local < high)] - low + self.starts[k])
                for holder, places in enumerate(received if rank == self.rank else ()):
                    is_its = (bounds[holder] <= local) & (local < bounds[holder + 1])
                    places.append(is_its.nonzero().flatten() + at)
                at += len(local)
        self.in_held, self.in_claims = (
            (self._joined([x for its in lists for x in its]), [sum(map(len, x)) for x in lists])
            for lists in (sent, received)
        )

    def _move(self, source: Tensor, taken: Any, target: Tensor, put: Any) -> None:
        arrived = source.new_empty(len(put[0]))
        leaving = source.index_select(0, taken[0])
        dist.all_to_all_single(arrived, leaving, put[1], taken[1], self.group)
        target.index_put_((put[0],), arrived)

    def collect(self, claimed: Tensor) -> None:
        self._move(self.held, self.in_held, claimed.zero_(), self.in_claims)

    def deliver(self, claimed: Tensor) -> None:
        self._move(claimed, self.in_claims, self.held, self.in_held)
