"""The `Blocks` that a rule is given, and its state as each parameter sees it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.rules.rule import Piece, Rule
from mlip_muon.optim.stepping.buckets import Buckets, Placement
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.stepping.parts import state_shapes

TILES = "tiles"  # the key of their number, in the state of a rule that processes can share


class Batches(Buckets):
    """`stored` has each parameter's views of the state, unpadded. They are never replaced."""

    def __init__(
        self, flat: Flat, rule: type[Rule[Any]], options: Any, elements: tuple[int, ...]
    ) -> None:
        self.elements = elements
        shapes = state_shapes(rule, options)
        super().__init__(flat, lambda size: [*shapes(size)], bool(rule.entrywise))
        self.stored: list[dict[str, Tensor]] = [
            {TILES: torch.tensor(len(its), device="cpu")} if rule.entrywise else {}
            for its in flat.parts
        ]
        like = flat.vector.new_zeros(())
        self.states = [rule.init(like.expand(bucket.shape), options) for bucket in self.buckets]
        for bucket, state in zip(self.buckets, self.states, strict=True):
            for member in bucket.members:
                rows = slice(*(x // member.elements for x in (member.rows.start, member.rows.stop)))
                for name, shape in shapes(member.size).items():
                    view = getattr(state, name)[(rows, *map(slice, shape[1:]))]
                    key = rule.stored_as.get(name, name)
                    self.stored[member.parameter][f"{key}_{member.order}"] = view

    def views(self, vector: Tensor) -> list[Tensor]:
        return self.flat.views if vector is self.flat.vector else self.flat.views_of(vector)

    def pieces(self) -> list[list[tuple[tuple[int, int], list[Piece]]]]:
        return [[x for member in y.members for x in self._placed(member)] for y in self.buckets]

    def _placed(self, member: Placement) -> Iterator[tuple[tuple[int, int], list[Piece]]]:
        count, inputs, outputs = member.matrix.shape
        order = -1 if inputs > outputs else 1
        for k in range(0, count, member.elements):
            pieces = []
            for offset, shape, strides, corner in member.matrix.pieces:
                start = self.flat.starts[member.parameter] + offset + k * strides[0]
                pairs = shape[1:], strides[1:], corner
                pieces.append(Piece(start, strides[0], *(n for x in pairs for n in x[::order])))
            yield (member.size[0], member.size[1]), pieces

    def by_shape(self, function: Callable[[int, int], float]) -> Tensor:
        shapes = [member.matrix.shape for member in self.members]
        values = [x for count, *sides in shapes for x in [function(*sides)] * count]
        return torch.tensor(values, dtype=self.flat.vector.dtype, device="cpu").to(self.flat.vector)

    def entry_state(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        self._store(key, self.views(state := torch.zeros_like(self.flat.vector, dtype=dtype)))
        return state

    def parameter_state(self, key: str) -> Tensor:
        state = self.flat.vector.new_zeros(len(self.stored), dtype=torch.float32)
        self._store(key, state.unbind())
        return state

    def matrix_state(self, key: str) -> Tensor:
        state = self.flat.vector.new_zeros(sum(x.matrix.shape[0] for x in self.members))
        for member, part in self.by_member(state):
            view = part.view(-1, member.elements, 1, 1)
            self.stored[member.parameter][f"{key}_{member.order}"] = view
        return state

    def _store(self, key: str, views: Sequence[Tensor]) -> None:
        for stored, view in zip(self.stored, views, strict=True):
            stored[key] = view
