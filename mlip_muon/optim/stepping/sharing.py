"""Partition the tiles among processes, so that each computes and stores its share."""

import heapq
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.stepping.batches import TILES
from mlip_muon.optim.stepping.driver import Gradients
from mlip_muon.optim.stepping.exchange import Claim, Exchange, ShardedExchange
from mlip_muon.optim.stepping.flat import alike, present
from mlip_muon.optim.stepping.parts import parts_of, state_sizes
from mlip_muon.optim.stepping.stepper import CheckedGroup, Stepper, checked_gradients
from mlip_muon.optim.structure.blocks import Block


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


def _claims(checked: Sequence[CheckedGroup], group: Any) -> list[Claim]:
    """Tiles have bounded sides, so the work goes as the size of the state."""
    tiles, costs = [], []
    for rule, values, entries, _ in checked:
        for p, entry in entries.items():
            if _torch.is_sharded(p) and _torch.shard_place(p) != (group.rank(), group.size()):
                raise ValueError(
                    f"{entry.name} is not sharded along its first axis over process_group. Use "
                    "fully_shard, and give the group of its mesh's sharded axis."
                )
            tiles += [(p, k, tile) for k, tile in enumerate(parts_of(entry, rule))]
            costs += state_sizes(entry, rule, rule.options_type.read(values))
    return [Claim(*x, rank) for x, rank in zip(tiles, partition(costs, group.size()), strict=True)]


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
        self.group, claims = process_group, _claims(checked, process_group)
        self._entries = {p: entry for x in checked for p, entry in x.entries.items()}
        self._rows = {p: row for row, x in enumerate(checked) for p in x.entries}
        self.exchanges: list[Exchange] = []
        for params in alike(self._entries):
            cls = ShardedExchange if _torch.is_sharded(params[0]) else Exchange
            self.exchanges.append(cls(params, claims, self.group))
        copies = [pair for x in self.exchanges for pair in zip(x.own, x.copies, strict=True)]
        own = [x._replace(entries={}) for x in checked]
        for x, copy in copies:
            entry, shape = self._entries[x.parameter], x.matrix.shape
            blocks = (Block(0, shape, copy.stride()),) if entry.blocks else ()  # type: ignore[arg-type]
            own[self._rows[x.parameter]].entries[copy] = entry._replace(shape=shape, blocks=blocks)
        super().__init__(own, groups, compile, claims[0].parameter.device)
        self.structure = [x.structure() for x in checked]
        # `torch.distributed.checkpoint` wants some state of every parameter in every process.
        state = {x.parameter: {TILES: torch.tensor(x.order + 1, device="cpu")} for x in claims}
        for x, copy in copies:
            found = (item for item in self.state[copy].items() if item[0] != TILES)
            state[x.parameter] |= {f"{key.removesuffix('0')}{x.order}": view for key, view in found}
        self.state = state

    def gradients(self) -> list[Gradients]:
        found = (checked_gradients((p, self._entries[p]) for p in x.params) for x in self.exchanges)
        return [[None if x is None else _torch.local(x) for x in grads] for grads in found]

    def step(self, gradients: list[Gradients], calls: Sequence[int], skips: Sequence[Any]) -> None:
        for exchange, grads in zip(self.exchanges, gradients, strict=True):
            exchange.collect(exchange.held.load(grads), exchange.grads)
            exchange.claimed.zero_()  # so that the step leaves its change there
        squares = [x.held.vector.dot(x.held.vector) for x in self.exchanges]
        refusals = self.is_sound(squares, skips).logical_not().float()
        dist.all_reduce(refusals, group=self.group)
        super().step(super().gradients(), calls, [refusals])
        for exchange, grads in zip(self.exchanges, gradients, strict=True):
            exchange.deliver()
            pairs = present([*zip(exchange.params, exchange.held.views, strict=True)], grads)
            for row in range(len(self.checked)):
                own = [(p, change) for p, change in pairs if self._rows[p] == row]
                self.write(row, [_torch.local(p) for p, _ in own], [change for _, change in own])

    def squared_norms(self) -> dict[tuple[Tensor, int], Tensor]:
        """Each process measures its own tiles, and adds the others' to its zeros."""
        for exchange in self.exchanges:  # a copy's own change also fills the gaps of a matrix
            exchange.collect(exchange.held.vector, exchange.claimed)
        for _, driver in self.drivers:
            driver.flat.load(driver.params)
        for exchange in self.exchanges:
            exchange.collect_weights()
        own, found = super().squared_norms(), {}
        for exchange in self.exchanges:
            counts = [x.matrix.shape[0] for x in exchange.claims]
            squares = exchange.claimed.new_zeros(2, sum(counts))
            for x, part in zip(exchange.claims, squares.split(counts, 1), strict=True):
                found[x.parameter, x.order] = part
            for x, copy in zip(exchange.own, exchange.copies, strict=True):
                found[x.parameter, x.order].copy_(own[copy, 0])
            dist.all_reduce(squares, group=self.group)
        return found
