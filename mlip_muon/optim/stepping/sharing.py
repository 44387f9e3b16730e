"""Partition the tiles among processes, so that each computes and stores its share."""

import heapq
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.stepping.batches import TILES
from mlip_muon.optim.stepping.driver import Gradients, present
from mlip_muon.optim.stepping.exchange import Exchange, Holding, Replicated, Sharded
from mlip_muon.optim.stepping.parts import parts_of, state_shapes, state_size
from mlip_muon.optim.stepping.stepper import CheckedGroup, Stepper, checked_gradients
from mlip_muon.optim.structure.blocks import Block, Matrix
from mlip_muon.optim.structure.plan import Entry


class Tiled(NamedTuple):
    """A parameter, and its tiles."""

    row: int  # of its group
    parameter: Tensor
    entry: Entry
    parts: list[Matrix]
    costs: list[int]  # tiles have bounded sides, so the work goes as the size of the state


class Pool(NamedTuple):
    """Parameters that move together. The rule sees `changes`, which start at zero, as weights."""

    members: list[Tiled]
    exchange: Exchange
    changes: Tensor
    grads: Tensor


def chosen_group(given: Any) -> Any:
    """A configuration file can only name the group. "world" is all processes, be it one or many."""
    if given is None or isinstance(given, dist.ProcessGroup):
        return given
    if given != "world":
        raise TypeError(f'process_group is {given!r}. Give a ProcessGroup, or "world" for all.')
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            'process_group is "world", but the processes have not met. Call '
            "torch.distributed.init_process_group before you make the optimizer."
        )
    return dist.group.WORLD


def partition(costs: Sequence[int], processes: int) -> list[int]:
    """The dearest first, each to the process that has least so far."""
    loads, owners = [(0, rank) for rank in range(processes)], [0] * len(costs)
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        load, owners[k] = loads[0]
        heapq.heapreplace(loads, (load + costs[k], owners[k]))
    return owners


def _members(checked: Sequence[CheckedGroup]) -> Iterator[Tiled]:
    for row, (rule, values, entries, _) in enumerate(checked):
        options = rule.options_type.read(values)
        for p, entry in entries.items():
            parts = parts_of(entry, its_rule := rule.for_blocks(bool(entry.blocks)), options)
            shapes = state_shapes(its_rule, options)
            yield Tiled(row, p, entry, parts, [state_size(part, shapes) for part in parts])


def _holding(member: Tiled, group: Any) -> Holding:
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


def _untiled(rule: Any) -> Any:
    """For blocks that are tiles already. One that is thinner than its block would be cut again."""
    return type(rule.__name__, (rule,), {"tile": Rule.tile})


class SharedStepper(Stepper):
    """A `Stepper` on dense copies of this process's tiles, between two exchanges.

    The state has the keys that one process would give it, so `torch.distributed.checkpoint` can
    join the shares, and partition them anew.
    """

    def __init__(
        self,
        checked: Sequence[CheckedGroup],
        groups: Sequence[Mapping[str, Any]],
        compile: bool | None,
        process_group: Any,
    ) -> None:
        self.group, members = process_group, list(_members(checked))
        tiles = [(x.parameter, k) for x in members for k in range(len(x.parts))]
        owners = partition([cost for x in members for cost in x.costs], process_group.size())
        self._owners = dict(zip(tiles, owners, strict=True))
        alike: dict[Any, list[Tiled]] = {}
        for x in members:
            p = x.parameter
            alike.setdefault((_torch.is_sharded(p), p.device, p.dtype), []).append(x)
        self._copies: list[tuple[Tiled, int, Tensor]] = []
        self.pools = [self._pool(its) for its in alike.values()]

        own = [x._replace(rule=_untiled(x.rule), entries={}) for x in checked]
        for x, k, copy in self._copies:
            shape = x.parts[k].shape
            blocks = (Block(0, shape, copy.stride()),) if x.entry.blocks else ()  # type: ignore[arg-type]
            own[x.row].entries[copy] = x.entry._replace(shape=shape, blocks=blocks)
        super().__init__(own, groups, compile, members[0].parameter.device)
        self.structure = [x.structure() for x in checked]
        # `torch.distributed.checkpoint` wants some state of every parameter in every process.
        state = {x.parameter: {TILES: torch.tensor(len(x.parts), device="cpu")} for x in members}
        for x, k, copy in self._copies:
            found = (item for item in self.state[copy].items() if item[0] != TILES)
            state[x.parameter] |= {f"{key.removesuffix('0')}{k}": view for key, view in found}
        self.state = state

    def _pool(self, members: list[Tiled]) -> Pool:
        claims: list[list[tuple[int, int]]] = [[] for _ in range(self.group.size())]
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
        pairs = ([(x.parameter, x.entry) for x in pool.members] for pool in self.pools)
        found = map(checked_gradients, pairs)
        return [[None if x is None else _torch.local(x) for x in grads] for grads in found]

    def step(self, gradients: list[Gradients], calls: Sequence[int], skips: Sequence[Any]) -> None:
        for pool, grads in zip(self.pools, gradients, strict=True):
            pool.exchange.held.zero_()
            if given := present(grads, grads):
                _torch.copy_all(present(pool.exchange.views, grads), given)
            pool.exchange.collect(pool.grads)
            pool.changes.zero_()
        squares = [torch.dot(x.exchange.held, x.exchange.held) for x in self.pools]
        refusals = self.is_sound(squares, skips).logical_not().float()
        dist.all_reduce(refusals, group=self.group)
        super().step(super().gradients(), calls, [refusals])
        for pool, grads in zip(self.pools, gradients, strict=True):
            pool.exchange.deliver(pool.changes)
            pairs = present([*zip(pool.members, pool.exchange.views, strict=True)], grads)
            for row in range(len(self.checked)):
                params = [_torch.local(x.parameter) for x, _ in pairs if x.row == row]
                self.write(row, params, [change for x, change in pairs if x.row == row])

    def last_changes(self) -> Iterator[tuple[Entry, Tensor, Tensor]]:
        for pool in self.pools:
            for (_, p, entry, *_), change in zip(pool.members, pool.exchange.views, strict=True):
                yield entry, _torch.whole(_torch.local(p), p), _torch.whole(change, p)
