"""`torch.optim.SGD`: weight decay is part of the gradient, and the first is not dampened."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules.options import FLAG, FRACTION, SHARE, Options, lr_ratio, option
from mlip_muon.optim.rules.rule import Rule, Stage, Step


@dataclass(frozen=True)
class SGDOptions(Options):
    lr_ratio: float = lr_ratio(1.0)
    momentum: Tensor = option(0.9, FRACTION, "The factor on the past in the sum.", scheduled=True)
    dampening: float = option(0.0, SHARE, "The share of the gradient that the sum leaves out.")
    nesterov: bool = option(False, FLAG, "Whether the update looks one step ahead.")


class State(NamedTuple):
    momentum_buffer: Tensor
    started: Tensor


def init(weights: Tensor, options: SGDOptions) -> State:
    return State(torch.zeros_like(weights), torch.zeros_like(weights, dtype=torch.bool))


def direction(
    grad: Tensor, state: State, step: Step, options: SGDOptions
) -> tuple[tuple[Tensor], State]:
    carried = options.momentum * state.momentum_buffer + (1 - options.dampening) * grad
    velocity = torch.where(state.started & (options.momentum != 0), carried, grad)
    ahead = grad + options.momentum * velocity if options.nesterov else velocity
    return (ahead,), State(velocity, state.started.new_ones(()))


SGD = Rule("sgd", SGDOptions, entries=Stage(direction, init), coupled=True)
