"""Run any rule on the parameters of one group that share a device and a dtype."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.buckets import Buckets, Member
from mlip_muon.optim.engine.clustering import Size
from mlip_muon.optim.engine.flat import Flat
from mlip_muon.optim.engine.parts import parts_of
from mlip_muon.optim.rules.rule import Pace, Rule, Stage, Step
from mlip_muon.optim.structure.blocks import Matrix
from mlip_muon.optim.structure.plan import Entry

Gradients = list[Tensor | None]
TILES = "tiles"  # the key of their number, in the state of a rule that processes can share


class Driver:
    """A step is `load`, `begin`, `advance` and `write`. Where `ok`, a scalar on the device,
    is false, weights and state keep their bits.

    Attributes:
        state: Each parameter's views of the batched state. They are never replaced.
        now: The step's row of the dials, whose entries are called `dials`.
        vector: The gradient after `load`, and the change of the weights after `advance`.
    """

    def __init__(
        self,
        rule: Rule,
        params: list[Tensor],
        entries: Sequence[Entry],
        values: Mapping[str, Any],
        dials: Sequence[str],
    ) -> None:
        self.rule, self.params, self.entries, self.device = rule, params, entries, params[0].device
        self.now = params[0].new_zeros(len(dials))
        live = dict(zip(dials, self.now, strict=True))
        self.rate, self.count, self.taken = live["rate"], live["steps"], live["taken"]
        self.decay = live["weight_decay"]
        scheduled = {key: live[key] for key, x in rule.options.declared().items() if x.scheduled}
        self.options = replace(rule.options.read(values), **scheduled)

        parts = [parts_of(entry, rule, self.options) for entry in entries]
        self.flat = Flat([entry.shape for entry in entries], parts)
        self.vector = self._weights()
        self.views = self.flat.views(self.vector)
        self._bits = self.vector.view(torch.int32)
        self.state: list[dict[str, Tensor]] = [{} for _ in params]
        if rule.entries:
            self.entry_state = rule.entries.init(self.vector, self.options)
            for key, tensor in fields_of(self.entry_state).items():
                for state, view in zip(self.state, self.flat.views(tensor), strict=True):
                    state[key] = view
        if rule.blocks:
            self._batch(rule.blocks, parts)
        if rule.pace:
            self._start_pace(rule.pace, parts)
        if rule.coupled:
            self.weights = self._weights()
            self.weight_views = self.flat.views(self.weights)
        self.vector.zero_()

    def _weights(self) -> Tensor:
        vector = self.params[0].new_zeros(self.flat.size)
        _torch.copy_all(self.flat.views(vector), self.params)
        return vector

    def _batch(self, stage: Stage, parts: Sequence[list[Matrix]]) -> None:
        by_element = self.rule.by_element

        @cache
        def shapes(size: Size) -> dict[str, torch.Size]:
            """Of the state of one block with no padding. What is stored is cut to these."""
            shape = (1, size[2], *size[:2]) if by_element else (1, *size[:2])
            block = torch.zeros(shape, dtype=self.vector.dtype, device="cpu")
            state = stage.init(block, block.new_ones([1] * len(shape)), self.options)
            return {key: x.shape for key, x in fields_of(state).items()}

        self.buckets = Buckets(parts, self.flat, self.device, lambda x: [*shapes(x)], by_element)
        self.scales = self.buckets.per_block(
            lambda member: -self.rule.scale(*member.matrix.shape[1:], self.options), self.vector
        )
        self.block_states = self._initial(stage)
        for bucket, state in zip(self.buckets.buckets, self.block_states, strict=True):
            for member in bucket.members:
                rows = slice(*(x // member.elements for x in (member.rows.start, member.rows.stop)))
                for key, shape in shapes(member.size).items():
                    view = getattr(state, key)[(rows, *map(slice, shape[1:]))]
                    self.state[member.parameter][f"{key}_{member.order}"] = view

    def _initial(self, stage: Stage | Pace) -> list[Any]:
        areas = self.buckets.per_block(lambda member: math.prod(member.size[:2]), self.vector)
        counts = [x[:, :1] if self.rule.by_element else x for x in self._by_bucket(areas)]
        pairs = zip(self._gather(self.vector), counts, strict=True)
        return [stage.init(*pair, self.options) for pair in pairs]

    def _start_pace(self, pace: Pace, parts: Sequence[list[Matrix]]) -> None:
        states = self._initial(pace)
        self.pace_state = states[0]._make(map(_in_one, zip(*states, strict=True)))
        members = [member for bucket in self.buckets.buckets for member in bucket.members]
        for key, numbers in fields_of(self.pace_state).items():
            views = numbers.split([member.elements for member in members])
            for member, view in zip(members, views, strict=True):
                self.state[member.parameter][f"{key}_{member.order}"] = view.unsqueeze(0)
        for state, its in zip(self.state, parts, strict=True):
            state[TILES] = torch.tensor(len(its), device="cpu")

    def _with_elements(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.rule.by_element:
            return batches
        pairs = zip(batches, self.buckets.buckets, strict=True)
        return [x.unflatten(0, (-1, bucket.elements)) for x, bucket in pairs]

    def _gather(self, vector: Tensor) -> Sequence[Tensor]:
        return self._with_elements(self.buckets.gather(vector))

    def _by_bucket(self, values: Tensor) -> Sequence[Tensor]:
        return self._with_elements(values.split_with_sizes(self.buckets.counts))

    def load(self, grads: Gradients) -> Sequence[Tensor]:
        """Take the gradients, and return scalars that are finite only if they can be used."""
        present = _present(grads, grads)
        if len(present) < len(grads):
            self.vector.zero_()
        if present:
            _torch.copy_all(_present(self.views, grads), present)
        if self.rule.coupled:
            _torch.copy_all(self.weight_views, self.params)
        if self.rule.squares:
            return [torch.dot(self.vector, self.vector)]
        return self.vector.aminmax()

    def idle_state(self, grads: Gradients) -> list[Tensor]:
        """One graph serves all steps, so what has no gradient is computed too, and put back."""
        idle = (state for state, grad in zip(self.state, grads, strict=True) if grad is None)
        return [tensor for state in idle for key, tensor in state.items() if key != TILES]

    def begin(self, now: Tensor, ok: Tensor) -> None:
        """Take the step's row of the dials. In a skipped step, the gradient becomes zero."""
        self.now.copy_(now)
        # As integers, NaN times 0 is 0. On a CPU this is far faster than a masked fill.
        self._bits.mul_(ok.to(self.device))

    def advance(self) -> None:
        """The mathematics, on tensors alone. This is the part that is compiled."""
        rule = self.rule
        grad = self.vector
        if rule.pace and rule.blocks:
            self._advance_paced(rule.pace, rule.blocks)
            return
        # An element that the batch lacks has a zero block. Its fading momentum, once normalised,
        # would go on taking steps of full size.
        if rule.blocks:
            active = self.buckets.is_nonzero(grad).to(grad.dtype)
        if rule.coupled:
            grad.addcmul_(self.weights, self.decay)
        vectors = (grad,)
        if rule.entries:
            step = Step(self.count, self.taken, self.rate)
            vectors = self._run(rule.entries, vectors, self.entry_state, step)
        if not rule.blocks:
            self.vector.copy_(vectors[0] * -self.rate)
            return
        changes = []
        for inputs, state, mask, factor in zip(
            zip(*[self._gather(vector) for vector in vectors], strict=True),
            self.block_states,
            self._by_bucket(active),
            self._by_bucket((active * self.scales).mul_(self.rate)),
            strict=True,
        ):
            direction = self._run(rule.blocks, inputs, state, Step(self.count, mask, self.rate))
            changes.append(direction.to(grad.dtype).mul_(factor))
        self.buckets.scatter(changes, self.vector)

    def _advance_paced(self, pace: Pace, stage: Stage) -> None:
        grads = self._gather(self.vector)
        lengths = _in_one([torch.linalg.vector_norm(x, dim=(2, 3)) for x in grads])
        step = Step(self.count, lengths.sign(), self.rate, self.scales)
        paced = pace.before(lengths, self.pace_state, step, self.options)
        numbers = self._by_bucket(torch.cat([step.active, *paced], 1))
        outputs = []
        for grad, state, own in zip(grads, self.block_states, numbers, strict=True):
            active, *inputs = own.split(1, 2)
            outputs.append(self._run(stage, [grad, *inputs], state, step._replace(active=active)))
        directions, *measures = zip(*outputs, strict=True)
        factors = pace.after([*map(_in_one, measures)], paced, self.pace_state, step, self.options)
        scaled = self._by_bucket(factors * step.active * self.scales * self.rate)
        changes = [x.mul_(k).flatten(0, 1) for x, k in zip(directions, scaled, strict=True)]
        self.buckets.scatter(changes, self.vector)

    def _run(self, stage: Stage, inputs: Sequence[Tensor], state: Any, step: Step) -> Any:
        output, new = stage.update(*inputs, state, step, self.options)
        _keep(state, new, step.active)
        return output

    def refresh(self, calls: int | None) -> None:
        """`calls` counts the earlier steps. With None, a mask times the refresh."""
        if not self.rule.refresh:
            return
        mask = self.taken
        if calls is None:
            mask = mask * self.rule.is_due(self.count, self.options)
        elif not self.rule.is_due(calls, self.options):
            return
        for state in self.block_states:
            # With a mask of 0 or 1 this picks as `where` does, and is far faster on a CPU.
            for old, new in zip(state, self.rule.refresh(state, self.options), strict=True):
                if new is not old:
                    old.lerp_(new, mask)

    def write(self, grads: Gradients, may_decay: bool) -> None:
        if params := _present(self.params, grads):
            if may_decay and not self.rule.coupled:
                _torch.multiply_all(params, 1 - self.rate * self.decay * self.rule.decay_rate)
            _torch.add_all(params, _present(self.views, grads))

    def lengths(self) -> Iterator[tuple[Member, Tensor]]:
        """The norm of each matrix of the weights."""
        batches = self.buckets.gather(self._weights())
        for bucket, batch in zip(self.buckets.buckets, batches, strict=True):
            norms = torch.linalg.matrix_norm(batch)
            yield from ((member, norms[member.rows]) for member in bucket.members)


def _in_one(batches: Sequence[Tensor]) -> Tensor:
    """One number for each matrix of each batch -> [matrices, 1, 1]."""
    return torch.cat([x.reshape(-1) for x in batches]).view(-1, 1, 1)


def fields_of(state: Any) -> dict[str, Tensor]:
    return {key: x for key, x in state._asdict().items() if x is not None}


def _present(items: Sequence[Any], grads: Gradients) -> list[Any]:
    return [item for item, grad in zip(items, grads, strict=True) if grad is not None]


def _keep(state: Any, new: Any, active: Tensor) -> None:
    """Move the new state into the old one's tensors, where `active` is not 0."""
    if new is state:
        return
    mask = active > 0
    pairs = [(old, x) for old, x in zip(state, new, strict=True) if x is not old]
    # All are computed first, since a new field may be another old one.
    merged = [torch.where(mask, x, old) for old, x in pairs]
    for (old, _), x in zip(pairs, merged, strict=True):
        old.copy_(x)
