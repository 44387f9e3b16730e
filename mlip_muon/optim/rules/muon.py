"""Muon: momentum, orthogonalized block by block (github.com/KellerJordan/Muon)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlip_muon.optim.rules.newton_schulz import Iteration, polar_factor
from mlip_muon.optim.rules.options import FLAG, FRACTION, SHARE, one_of, option, rate
from mlip_muon.optim.rules.rule import Blocks, Rule, Step

# The factor on an orthogonal update, from the inputs and outputs of the map, however it is stored.
SCALES: dict[str, Callable[[int, int], float]] = {
    "adam": lambda i, o: 0.2 * max(i, o) ** 0.5,  # entries of about 0.2, like AdamW's
    "original": lambda i, o: max(1, o / i) ** 0.5,
    "spectral": lambda i, o: (o / i) ** 0.5,
    "nequip": lambda i, o: max(1, i / o) ** 0.5,  # the original rule, applied to (input, output)
    "none": lambda i, o: 1.0,
}


@dataclass(frozen=True)
class MuonOptions(Iteration):
    lr: float = rate(0.1)
    weight_decay: float = rate(0.0)
    momentum: Tensor = option(0.95, FRACTION, scheduled=True)
    nesterov: bool = option(True, FLAG)
    average: bool = option(True, FLAG)
    dampening: float = option(0.0, SHARE)
    scale: str = option("adam", one_of(SCALES))

    def conflict(self) -> tuple[str, str] | None:
        if self.dampening and self.average:
            return "dampening", "applies to a classical sum. Set average=False."
        return None


class MuonRule(Rule[MuonOptions]):
    name, options_type = "muon", MuonOptions

    def __init__(self, blocks: Blocks, weights: Tensor, options: MuonOptions) -> None:
        super().__init__(blocks, weights, options)
        self.velocity = blocks.entry_state("momentum_buffer")
        self.scales = blocks.by_shape(SCALES[options.scale])
        self.norms = self.scales * blocks.by_shape(min).sqrt()

    def update(self, grad: Tensor, step: Step) -> None:
        # An element that the batch lacks has a zero block. Its fading momentum, once normalised,
        # would go on taking steps of full size.
        factors = self.scales * self.blocks.is_nonzero(grad)
        batches = self.blocks.gather(self._momentum(grad, step))
        polar = [polar_factor(x.squeeze(1), self.options).to(x.dtype).view_as(x) for x in batches]
        self.blocks.scatter(polar, factors, grad)

    def _momentum(self, grad: Tensor, step: Step) -> Tensor:
        velocity, options, momentum = self.velocity, self.options, self.options.momentum
        if options.average:
            velocity.lerp_(grad, step.taken * (1 - momentum))
            return grad.lerp_(velocity, momentum) if options.nesterov else velocity
        velocity.mul_(torch.where(step.taken > 0, momentum, 1))
        velocity.add_(grad, alpha=1 - options.dampening)
        return grad.addcmul_(velocity, momentum) if options.nesterov else velocity
