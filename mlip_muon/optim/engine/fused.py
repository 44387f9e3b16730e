"""Run a rule that is one of torch's kernels, which needs no flat vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.driver import Gradients, fields_of
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.structure.plan import Entry

LONG = 2**17  # entries from which a CPU's sum beats its norm by more than a call costs


class FusedDriver:
    """As `Driver`. The kernel takes its options from the host, so a captured step fixes them."""

    def __init__(
        self,
        rule: Rule,
        params: list[Tensor],
        entries: Sequence[Entry],
        values: Mapping[str, Any],
        dials: Sequence[str],
    ) -> None:
        assert rule.fused
        self.rule, self.params, self.entries, self.device = rule, params, entries, params[0].device
        self.stage, self.options = rule.fused, rule.options.read(values)
        self.now = params[0].new_zeros(len(dials), dtype=torch.float32)
        self._live = dict(zip(dials, self.now, strict=True))
        self._exact = self.device.type == "cpu" and params[0].dtype == torch.float64
        self._rate = dials.index("rate")
        self._states = [self.stage.init(p, self.options) for p in params]
        self.state = [fields_of(state) for state in self._states]

    def load(self, grads: Gradients) -> Sequence[Tensor]:
        limit = LONG if self.device.type == "cpu" else float("inf")
        present = [grad for grad in grads if grad is not None]
        sums = [grad.sum() for grad in present if grad.numel() >= limit]
        if short := [grad for grad in present if grad.numel() < limit]:
            sums += _torch.norms(short, 1)
        return sums

    def write(self, grads: Gradients, now: Tensor, decay: float | None) -> None:
        """`now` is the step's row of the dials. If `decay` is None, it is read there."""
        # The kernel walks memory, so a gradient must lie as its parameter does.
        rows = [
            (p, grad if grad.stride() == p.stride() else torch.empty_like(p).copy_(grad), *state)
            for p, grad, state in zip(self.params, grads, self._states, strict=True)
            if grad is not None
        ]
        if not rows:
            return
        params, laid_out, *columns = map(list, zip(*rows, strict=True))
        self.now.copy_(now)
        live = self._live
        # Only the CPU's kernel takes a rate in float64.
        rate = now[self._rate].cpu() if self._exact else live["rate"]
        if decay is None:
            _torch.multiply_all(params, (1 - rate * live["weight_decay"]).to(params[0].dtype))
        state, flags = self._states[0]._make(columns), (live["taken"], live["refused"])
        self.stage.update(params, laid_out, state, *flags, rate, decay or 0.0, self.options)
