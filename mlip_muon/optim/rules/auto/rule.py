"""Auto: whitened momentum, in steps that are a share of each block's own size."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto import step_size
from mlip_muon.optim.rules.auto.direction import Coefficients, direction
from mlip_muon.optim.rules.auto.recipes import AutoOptions
from mlip_muon.optim.rules.eigenbasis import TINY, State
from mlip_muon.optim.rules.rule import Blocks, Rule, Step


class Auto(Rule[AutoOptions]):
    """The elements of a block share its statistics, and each has its own momentum and history."""

    name, options_type, squares_gradient = "auto", AutoOptions, True
    stored_as: ClassVar = {"exp_avg_sq": "second"}
    rotates: ClassVar = True
    decay_rate = 0.01  # that of NequIP's and MACE's Adam, so that a weight decay carries over

    def __init__(self, blocks: Blocks, weights: Tensor, options: AutoOptions) -> None:
        super().__init__(blocks, weights, options)
        self.recipe = options.constants
        self.history = step_size.History(*map(blocks.matrix_state, step_size.STORED_AS))
        entries = blocks.by_shape(lambda inputs, outputs: inputs * outputs)
        self.scales = blocks.by_shape(self._speed) * entries.sqrt()
        squares = (x.square().sum((2, 3)) for x in blocks.gather(weights))
        size = (_joined(x.mean(1, keepdim=True).expand_as(x) for x in squares) / entries).sqrt()
        self.history.size.copy_(self._first_size(size, entries))

    def _speed(self, inputs: int, outputs: int) -> float:
        return self.recipe.readout if outputs == 1 else self.recipe.embedding if inputs == 1 else 1

    def _first_size(self, size: Tensor, entries: Tensor) -> Tensor:
        """A block that starts at zero is taken to become as large as the model's others."""
        typical = self.options.typical_size
        return torch.where(size > self.recipe.zero * typical, size, typical)

    @classmethod
    def init(cls, batch: Tensor, options: AutoOptions) -> State:
        count, elements, rows, cols = batch.shape
        rotated = range(2, options.constants.max_side + 1) if cls.rotates else range(0)
        momentum = batch.new_zeros(count, rows, elements, cols).transpose(1, 2)
        return eigenbasis.init(batch, rotated)._replace(momentum=momentum)

    def update(self, grad: Tensor, step: Step) -> None:
        blocks, history, recipe = self.blocks, self.history, self.recipe
        grads = blocks.gather(grad)
        norm = _joined(torch.linalg.vector_norm(x, dim=(2, 3)) for x in grads)
        active = norm.sign()
        step_size.restart(history, active, recipe)
        t = history.steps.add_(active).clamp(min=1)

        clipped, ratio = step_size.clip(norm, history, t, active, recipe)
        beta1 = (t / (t + recipe.momentum_warmup)).clamp_max_(self.options.momentum)
        coefficients = Coefficients(
            active,
            gain=clipped / (norm + TINY),
            momentum_share=active - active * beta1,
            statistics_share=1 / t.clamp(max=recipe.memory),
            damping=step_size.damping(ratio, history, t, active, recipe),
        )
        batches = zip(grads, blocks.states, blocks.split(torch.stack(coefficients)), strict=True)
        found = [
            direction(x, state, Coefficients(*own.unbind()), recipe) for x, state, own in batches
        ]

        length = _joined(x.norm for x in found)
        if recipe.reach:  # all of a step in one direction would go much too far
            peak = _joined(x.peak for x in found)
            length = torch.maximum(length, peak * self.scales / recipe.reach)
        share = step_size.share_of_size(history, step.rate, active, recipe)
        factors = share * history.size * self.scales / length.clamp(min=1e-20)
        blocks.scatter([x.update for x in found], factors, grad)

        momentum_norm = _joined(x.momentum_norm for x in found)
        is_new = step_size.agrees(clipped, momentum_norm, beta1, history, recipe)
        history.streak.lerp_((history.streak + 1) * (is_new & (ratio > recipe.jump)), active)
        history.momentum_norm.copy_(torch.where(active > 0, momentum_norm, history.momentum_norm))

    def is_refresh_due(self, steps: Any) -> Any:
        return (steps < self.recipe.first_refreshes) | (steps % self.options.refresh == 0)

    def refreshed(self, state: State) -> State:
        return eigenbasis.refreshed(state) if state.sides() else state

    @classmethod
    def tile(cls, count: int, inputs: int, outputs: int, options: AutoOptions) -> tuple[int, int]:
        """A side much longer than a gradient's rank would cost more to refresh than to use."""
        recipe = options.constants
        if not cls.rotates or not (thin := recipe.tile):
            return inputs, outputs
        most = [recipe.max_side if count * other >= thin else thin for other in (outputs, inputs)]
        return most[0], most[1]


class Entrywise(Auto):
    """For biases, gains and shifts: the same, with no rotation and no tiles."""

    name, rotates = "entrywise", False

    def _speed(self, inputs: int, outputs: int) -> float:
        return self.recipe.gain

    def _first_size(self, size: Tensor, entries: Tensor) -> Tensor:
        """A bias may start anywhere near zero, and a shift at 1000 eV. Neither tells how far it
        must move, which is as far as a gain of 1 does, or as the matrices do.
        """
        low, high = sorted((1.0, self.options.typical_size))
        is_telling = (entries >= 16) & (size > self.recipe.zero * self.options.typical_size)
        return torch.where(is_telling, size, size.clamp(min=low)).clamp(max=high)


Auto.entrywise = Entrywise


def _joined(numbers: Iterable[Tensor]) -> Tensor:
    """[count, elements] of each batch -> [matrices]."""
    return torch.cat([x.reshape(-1) for x in numbers])
