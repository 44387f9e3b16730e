"""SOAP: Adam in the eigenbasis of each block's gradients (Vyas et al., arXiv 2409.11321)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.eigenbasis import TINY, State, rotate, rotate_back
from mlip_muon.optim.rules.newton_schulz import Iteration, polar_factor
from mlip_muon.optim.rules.options import (
    COUNT,
    FLAG,
    FRACTION,
    POSITIVE,
    SIZE,
    Options,
    Range,
    is_number,
    option,
    rate,
)
from mlip_muon.optim.rules.rule import Blocks, Rule, Step

POWERS = Range(lambda v: is_number(v) and 0 < v <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class SOAPOptions(Options):
    lr: float = rate(0.4)
    anneal: float = rate(1.0)
    weight_decay: float = rate(0.0)
    momentum: Tensor = option(0.985, FRACTION, scheduled=True)
    momentum_warmup: float = option(5.0, SIZE)
    beta2: float = option(0.9, FRACTION)
    power: float = option(0.65, POWERS)
    eps: float = option(1e-5, POSITIVE)
    refresh: int = option(10, COUNT)
    max_side: int = option(128, COUNT)
    orthogonalize: bool = option(False, FLAG)


class SOAPRule(Rule[SOAPOptions]):
    name, options_type, squares_gradient = "soap", SOAPOptions, True
    stored_as: ClassVar = {"exp_avg_sq": "second"}
    spike: ClassVar = 10.0  # the most that a gradient counts for, in its block's usual norms
    norms: Tensor

    def __init__(self, blocks: Blocks, weights: Tensor, options: SOAPOptions) -> None:
        super().__init__(blocks, weights, options)
        self.velocity = blocks.entry_state("momentum_buffer")
        self.norms = blocks.by_shape(lambda i, o: 0.2 * (i * o) ** 0.5)  # entries of 0.2

    @classmethod
    def init(cls, batch: Tensor, options: SOAPOptions) -> State:
        return eigenbasis.init(batch, range(options.max_side + 1))

    def update(self, grad: Tensor, step: Step) -> None:
        blocks, options, t = self.blocks, self.options, step.count + 1
        beta1 = t.div_(t + options.momentum_warmup).clamp_max_(options.momentum)
        grads = [
            self._clipped(x, y) for x, y in zip(blocks.gather(grad), blocks.states, strict=True)
        ]
        blocks.scatter(grads, None, grad)
        self.velocity.lerp_(grad, step.taken - step.taken * beta1)
        nesterov, active = torch.lerp(grad, self.velocity, beta1), blocks.is_nonzero(grad)
        batches = zip(grads, blocks.gather(nesterov), blocks.split(active), strict=True)
        directions = [
            self._direction(state, *(x.squeeze(1) for x in inputs)).unsqueeze(1)
            for state, inputs in zip(blocks.states, batches, strict=True)
        ]
        blocks.scatter(directions, self.norms, grad)

    def _clipped(self, grad: Tensor, state: State) -> Tensor:
        """The momentum outlasts the second moment, so one spike would steer hundreds of steps."""
        usual = state.exp_avg_sq.sum((1, 2)).sqrt_().view(-1, 1, 1, 1)
        most = usual.mul_(self.spike).div_(torch.linalg.vector_norm(grad, dim=(2, 3), keepdim=True))
        return grad.mul_(torch.where(most > 0, most.clamp(max=1), 1))

    def _direction(self, state: State, grad: Tensor, nesterov: Tensor, active: Tensor) -> Tensor:
        """It has length 1 or 0, so the moments need no bias correction."""
        options, bases = self.options, (state.left_basis, state.right_basis)
        share = active * (1 - options.beta2)
        state.exp_avg_sq.lerp_(rotate(grad, *bases).square(), share)
        for axis, covariance, _ in state.sides():
            side = grad if axis == 1 else grad.mT
            covariance.lerp_(torch.bmm(side, side.mT), share)

        root = state.exp_avg_sq.sqrt()
        unit = active / root.amax((1, 2), keepdim=True).clamp_min_(TINY)
        floor = max(options.eps, TINY**0.5)  # so that no power of it overflows
        # On a CPU, `pow` takes twice as long as this.
        factor = root.mul_(unit).add_(floor).log_().mul_(-2 * options.power).exp_()
        update = rotate_back(rotate(nesterov.mul_(unit), *bases).mul_(factor), *bases)
        if options.orthogonalize:
            update = polar_factor(update, Iteration()).to(grad.dtype)
        norm = torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True)
        return update.div_(norm.clamp_min_(TINY))

    def is_refresh_due(self, steps: Any) -> Any:
        return (steps < self.options.refresh) | (steps % self.options.refresh == 0)

    def refresh(self, is_due: Tensor) -> None:
        eigenbasis.refresh(self.blocks.states, is_due)
