"""Deal whole matrices to processes, so that each computes and stores its share."""

import heapq
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.driver import TILES, Gradients
from mlip_muon.optim.engine.exchange import Exchange, Holding, Replicated, Sharded
from mlip_muon.optim.engine.parts import parts_of, state_size
from mlip_muon.optim.engine.stepper import Section, Stepper, checked_gradients, unscale
from mlip_muon.optim.structure.blocks import Block, Matrix
from mlip_muon.optim.structure.plan import Entry


class Member(NamedTuple):
    row: int  # of its section
    parameter: Tensor
    entry: Entry
    parts: list[Matrix]


class Pool(NamedTuple):
    """Parameters that move together. The rule sees `changes`, which start at zero, as weights."""

    members: list[Member]
    exchange: Exchange
    changes: Tensor
    grads: Tensor


def deal(costs: Sequence[int], processes: int) -> list[int]:
    """The dearest first, each to the process that has least so far."""
    loads, owners = [(0, rank) for rank in range(processes)], [0] * len(costs)
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        load, owners[k] = loads[0]
        heapq.heapreplace(loads, (load + costs[k], owners[k]))
    return owners


def _holding(member: Member, group: Any) -> Holding:
    p, size = member.parameter, dist.get_world_size(group)
    if not _torch.is_sharded(p):
        return Holding(p, [])
    if _torch.shard_place(p) != (dist.get_rank(group), size):
        raise ValueError(
            f"{member.entry.name} is not sharded along its first axis over process_group. Use "
            "fully_shard, and give the group of its mesh's sharded axis."
        )
    rows = -(-len(p) // size)
    bounds = [min(k * rows, len(p)) * math.prod(p.shape[1:]) for k in range(size + 1)]
    return Holding(_torch.local(p), bounds)


def _dense(entry: Entry, matrix: Matrix) -> Entry:
    _, inputs, outputs = matrix.shape
    block = Block(0, matrix.shape, (inputs * outputs, outputs, 1))
    return entry._replace(shape=matrix.shape, blocks=(block,) if entry.blocks else ())


class SharedStepper(Stepper):
    """A `Stepper` on dense copies of this process's matrices, between two exchanges.

    The state has the keys that one process would give it, so `torch.distributed.checkpoint` can
    join the shares, and deal them anew.
    """

    def __init__(
        self,
        sections: Sequence[Section],
        clocks: Sequence[Mapping[str, Any]],
        compile: bool,
        group: Any,
    ) -> None:
        self.group, self.members = group, list(_members(sections))
        everything = [(x, k) for x in self.members for k in range(len(x.parts))]
        # Tiles have bounded sides, so the work goes as the size of the state.
        costs = [state_size(x.parts[k], sys.maxsize * bool(x.entry.blocks)) for x, k in everything]
        owners = deal(costs, dist.get_world_size(group))
        self._owners = {
            (x.parameter, k): owner for (x, k), owner in zip(everything, owners, strict=True)
        }
        alike: dict[Any, list[Member]] = {}
        for x in self.members:
            p = x.parameter
            alike.setdefault((_torch.is_sharded(p), p.device, p.dtype), []).append(x)
        self._copies: list[tuple[Member, int, Tensor]] = []
        self.pools = [self._pool(members) for members in alike.values()]

        own = [x._replace(rule=replace(x.rule, longest=None), members=[]) for x in sections]
        for x, k, copy in self._copies:
            own[x.row].members.append((copy, _dense(x.entry, x.parts[k])))
        super().__init__(own, clocks, compile, self.members[0].parameter.device)
        self.structure = [section.structure() for section in sections]
        # `torch.distributed.checkpoint` wants some state of every parameter in every process.
        state = {
            x.parameter: {TILES: torch.tensor(len(x.parts), device="cpu")} for x in self.members
        }
        for x, k, copy in self._copies:
            found = (item for item in self.state[copy].items() if item[0] != TILES)
            state[x.parameter] |= {f"{key.removesuffix('0')}{k}": view for key, view in found}
        self.state = state

    def _pool(self, members: list[Member]) -> Pool:
        claims: list[list[tuple[int, int]]] = [[] for _ in range(dist.get_world_size(self.group))]
        for index, x in enumerate(members):
            for k in range(len(x.parts)):
                claims[self._owners[x.parameter, k]].append((index, k))
        holdings = [_holding(x, self.group) for x in members]
        cls = Sharded if holdings[0].bounds else Replicated
        matrices = [[(index, members[index].parts[k]) for index, k in its] for its in claims]
        exchange = cls(holdings, matrices, self.group)
        changes, grads = exchange.held.new_zeros(2, exchange.size)
        _torch.copy_all(exchange.views, [x.local for x in holdings])
        exchange.collect(changes)  # the rule measures the weights once
        at = 0
        for index, k in claims[exchange.rank]:
            shape = members[index].parts[k].shape
            where = slice(at, at := at + math.prod(shape))
            copy = changes[where].view(shape)
            copy.grad = grads[where].view(shape)
            self._copies.append((members[index], k, copy))
        return Pool(members, exchange, changes, grads)

    def gradients(self) -> list[Gradients]:
        found = [
            checked_gradients([(x.parameter, x.entry) for x in pool.members]) for pool in self.pools
        ]
        return [[None if x is None else _torch.local(x) for x in grads] for grads in found]

    def step(
        self,
        gradients: list[Gradients],
        calls: Sequence[int],
        skips: Sequence[Any],
        grad_scale: Tensor | None,
    ) -> None:
        if grad_scale is not None:
            unscale(gradients, grad_scale)
        work = [
            (pool, [k for k, grad in enumerate(grads) if grad is not None], grads)
            for pool, grads in zip(self.pools, gradients, strict=True)
        ]
        for pool, present, grads in work:
            pool.exchange.held.zero_()
            if present:
                _torch.copy_all(
                    [pool.exchange.views[k] for k in present], [x for x in grads if x is not None]
                )
            pool.exchange.collect(pool.grads)
            pool.changes.zero_()
        squares = [torch.dot(x.exchange.held, x.exchange.held).to(self.device) for x in self.pools]
        refusals = self.is_sound(squares, skips).logical_not().float()
        dist.all_reduce(refusals, group=self.group)
        super().step(super().gradients(), calls, [refusals], None)
        for pool, present, _ in work:
            pool.exchange.deliver(pool.changes)
            self._write(
                [pool.members[k] for k in present], [pool.exchange.views[k] for k in present]
            )

    def _write(self, members: list[Member], changes: list[Tensor]) -> None:
        for row, section in enumerate(self.sections):
            params = [_torch.local(x.parameter) for x in members if x.row == row]
            if params and self.known_decay(row) != 0:
                now = dict(zip(self.dials.names, self.dials.now[row], strict=True))
                factor = 1 - now["rate"] * now["weight_decay"] * section.rule.decay_rate
                _torch.multiply_all(params, factor.to(params[0]))
        if members:
            _torch.add_all([_torch.local(x.parameter) for x in members], changes)

    def last_changes(self) -> Iterator[tuple[Entry, Tensor, Tensor]]:
        for pool in self.pools:
            for x, change in zip(pool.members, pool.exchange.views, strict=True):
                p = x.parameter
                yield x.entry, _torch.whole(_torch.local(p), p), _torch.whole(change, p)


def _members(sections: Sequence[Section]) -> Iterator[Member]:
    for row, (_, rule, values, members) in enumerate(sections):
        options = rule.options.read(values)
        for p, entry in members:
            yield Member(
                row, p, entry, parts_of(entry, rule.for_blocks(bool(entry.blocks)), options)
            )
