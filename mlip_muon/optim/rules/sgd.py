"""`torch.optim.SGD`: weight decay is part of the gradient, and the first is not dampened."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlip_muon.optim.rules.options import FLAG, FRACTION, SHARE, Options, option, rate
from mlip_muon.optim.rules.rule import Blocks, Rule, Step


@dataclass(frozen=True)
class SGDOptions(Options):
    lr_ratio: float = rate(1.0)
    momentum: Tensor = option(0.9, FRACTION, scheduled=True)
    dampening: float = option(0.0, SHARE)
    nesterov: bool = option(False, FLAG)


class SGD(Rule[SGDOptions]):
    name, options_type, decay_rate = "sgd", SGDOptions, None

    def __init__(self, blocks: Blocks, weights: Tensor, options: SGDOptions) -> None:
        super().__init__(blocks, weights, options)
        self.velocity = blocks.entry_state("momentum_buffer")
        self.started = blocks.entry_state("started", torch.bool)

    def update(self, grad: Tensor, step: Step) -> None:
        momentum = self.options.momentum
        carried = momentum * self.velocity + (1 - self.options.dampening) * grad
        velocity = torch.where(self.started & (momentum != 0), carried, grad)
        self.velocity.lerp_(velocity, step.taken)
        self.started.logical_or_(step.taken > 0)
        grad.copy_(grad + momentum * velocity if self.options.nesterov else velocity)
