"""Run any rule on the parameters of one group that share a device and a dtype."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.rule import Rule, Step
from mlip_muon.optim.stepping.batches import TILES, Batches
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.stepping.parts import parts_of
from mlip_muon.optim.structure.plan import Entries

Gradients = list[Tensor | None]


class Driver:
    """A step is `load`, `begin`, `update` and `refresh`.

    Attributes:
        vector: The gradient after `load`, and the change of the weights after `update`.
        views: Each parameter's part of it.
    """

    def __init__(
        self,
        rule: type[Rule[Any]],
        entries: Entries,
        values: Mapping[str, Any],
        scheduled: Sequence[str],
    ) -> None:
        self.params, self.entries = list(entries), list(entries.values())
        self._row = self.params[0].new_zeros(len(scheduled))
        self._now = dict(zip(scheduled, self._row, strict=True))
        self.step = Step(*(self._now[key] for key in ("steps", "taken", "rate", "rate_in_use")))
        options = self.options_from(rule, values)
        self.flat = Flat(self.params, [parts_of(entry, rule) for entry in self.entries])
        self.vector, self.views = self.flat.load(self.params), self.flat.views
        self._bits = self.vector.view(torch.int32)
        self.blocks = Batches(self.flat, rule, options, values["elements"])
        self.rule = rule(self.blocks, self.vector, options)
        self.vector.zero_()

    def options_from(self, rule: type[Rule[Any]], values: Mapping[str, Any]) -> Any:
        declared = rule.options_type.declared()
        scheduled = {key: self._now[key] for key, x in declared.items() if x.scheduled}
        return replace(rule.options_type.read(values), **scheduled)

    def load(self, grads: Gradients) -> Tensor:
        """Take the gradients, and return a scalar that is finite only if they can be used."""
        vector = self.flat.load(grads)
        return vector.dot(vector) if self.rule.squares_gradient else vector.sum()

    def idle_state(self, grads: Gradients) -> list[Tensor]:
        """One graph serves all steps, so what has no gradient is computed too, and put back."""
        idle = (x for x, grad in zip(self.blocks.stored, grads, strict=True) if grad is None)
        return [tensor for state in idle for key, tensor in state.items() if key != TILES]

    def begin(self, row: Tensor, ok: Tensor) -> None:
        """Take the step's row of the schedule. In a skipped step, the gradient becomes zero."""
        self._row.copy_(row)
        if self.rule.decay_rate is None:
            _torch.add_all(self.views, _torch.products(self.params, self._now["weight_decay"]))
        # As integers, NaN times 0 is 0. On a CPU this is far faster than a masked fill.
        self._bits.mul_(ok.to(self.vector.device))

    def update(self) -> None:
        """On tensors alone. This is the part that is compiled."""
        self.rule.update(self.vector, self.step)
        self.vector.mul_(-self.step.rate)

    def refresh(self, calls: int | None) -> None:
        """`calls` counts the earlier steps. With None, the device's count decides."""
        is_due = self.rule.is_refresh_due(self.step.count if calls is None else calls)
        if is_due is False:
            return
        mask = self.step.taken * is_due
        with nullcontext() if calls is not None else _torch.replayed_only_if(mask):
            self.rule.refresh(mask)

    def squared_norms(self) -> Tensor:
        """[2, matrices]: of each one's last change, which lacks the decay, and of its weights."""
        vectors = self.vector, Flat(self.params, self.flat.parts).load(self.params)
        batches = (x for vector in vectors for x in self.blocks.gather(vector))
        return torch.cat([x.square_().sum((2, 3)).flatten() for x in batches]).view(2, -1)
