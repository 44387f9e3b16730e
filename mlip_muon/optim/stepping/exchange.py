"""Move entries between the processes that hold them and those that compute their change."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.structure.blocks import Matrix
from mlip_muon.optim.structure.parameters import unflatten


class Claim(NamedTuple):
    """A tile, and the process that steps it."""

    parameter: Tensor
    order: int  # among the parameter's tiles
    matrix: Matrix
    rank: int


class Exchange:
    """For `alike` parameters. Every process holds all their entries, and the same gradient.

    Attributes:
        held: All entries that this process holds: of the gradient, and then of the change.
        copies: For each of its `own` claims, a dense [count, inputs, outputs] in `claimed`. The
            rule takes those for weights, and finds their gradients in `grads`.
    """

    def __init__(self, params: list[Tensor], claims: Iterable[Claim], group: Any) -> None:
        self.params, self.group, self._places = params, group, {p: k for k, p in enumerate(params)}
        self.held = Flat([*map(_torch.local, params)], [()] * len(params))
        self.claims = [x for x in claims if x.parameter in self._places]
        self.own = [x for x in self.claims if x.rank == group.rank()]
        shapes = [x.matrix.shape for x in self.own]
        self.claimed, self.grads = self.held.vector.new_zeros(2, sum(map(math.prod, shapes)))
        self.copies = unflatten(self.claimed, shapes)
        for copy, grad in zip(self.copies, unflatten(self.grads, shapes), strict=True):
            copy.grad = grad
        self._index()
        self.collect_weights()  # the rule measures them once

    def _index(self) -> None:
        own = (self.held.positions(self._places[x.parameter], x.matrix) for x in self.own)
        self._sources = self._joined(own)
        self._zeros = [lane.runs(self.held.vector)[-1] for lane in self.held.lanes]

    def _joined(self, indices: Iterable[Tensor]) -> Tensor:
        longest = max(len(self.held.vector), len(self.claimed))
        dtype = torch.int32 if longest < 2**30 else torch.int64
        parts = [x.flatten().to(dtype) for x in (torch.zeros(0, device="cpu"), *indices)]
        return torch.cat(parts).to(self.claimed.device)

    def collect_weights(self) -> None:
        weights = [*map(_torch.local, self.params)]
        self.collect(Flat(weights, self.held.parts).load(weights), self.claimed)

    def collect(self, vector: Tensor, out: Tensor) -> None:
        """Fill a vector of this process's claims from one like that of `held`."""
        torch.index_select(vector, 0, self._sources, out=out)

    def deliver(self) -> None:
        """Fill `held` from every process's `claimed`, as a sum with the others' zeros.

        An all-gather would pad every share to the largest, which among many processes comes to
        several times the model.
        """
        vector = self.held.vector.zero_().index_put_((self._sources,), self.claimed)
        for zeros in self._zeros:  # the gaps of a matrix have written there
            zeros.zero_()
        dist.all_reduce(vector, group=self.group)


class ShardedExchange(Exchange):
    """Each process holds a stretch of each flat parameter. Either way is one all-to-all."""

    def _index(self) -> None:
        me, ranks, at = self.group.rank(), range(self.group.size()), 0
        sent: list[list[Tensor]] = [[] for _ in ranks]
        received: list[list[Tensor]] = [[] for _ in ranks]
        for p, _, matrix, rank in self.claims:
            shard = -(-len(p) // len(ranks)) * math.prod(p.shape[1:])  # the last may be shorter
            index, start = matrix.positions().flatten(), self.held.starts[self._places[p]]
            holders = index // shard  # -1 in a gap
            sent[rank].append(index[holders == me] % shard + start)
            if rank == me:
                for holder, places in enumerate(received):
                    places.append((holders == holder).nonzero() + at)
                at += len(index)
        self._in_held, self._in_claims = (
            (self._joined(x for its in lists for x in its), [sum(map(len, x)) for x in lists])
            for lists in (sent, received)
        )

    def _move(self, source: Tensor, taken: Any, target: Tensor, put: Any) -> None:
        arrived = source.new_empty(len(put[0]))
        leaving = source.index_select(0, taken[0])
        dist.all_to_all_single(arrived, leaving, put[1], taken[1], self.group)
        target.index_put_((put[0],), arrived)

    def collect(self, vector: Tensor, out: Tensor) -> None:
        self._move(vector, self._in_held, out.zero_(), self._in_claims)

    def deliver(self) -> None:
        self._move(self.claimed, self._in_claims, self.held.vector, self._in_held)
