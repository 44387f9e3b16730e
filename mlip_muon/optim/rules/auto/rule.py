"""Auto: whitened momentum, in steps that are a share of each block's own size."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto import elements, kernel, start, step_size, storage
from mlip_muon.optim.rules.auto.direction import Coefficients, direction
from mlip_muon.optim.rules.auto.recipes import AutoOptions
from mlip_muon.optim.rules.eigenbasis import TINY, State
from mlip_muon.optim.rules.rule import Blocks, Kernel, Rule, Step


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
        found = elements.neighbours(blocks.elements, self.recipe)
        self.neighbours = None if found is None else found.to(weights)
        self._measure(blocks.gather(weights), entries)

    def _speed(self, inputs: int, outputs: int) -> float:
        return self.recipe.readout if outputs == 1 else self.recipe.embedding if inputs == 1 else 1

    def _measure(self, weights: list[Tensor], entries: Tensor) -> None:
        history, options = self.history, self.options
        squares = [x.square().sum((2, 3)) for x in weights]
        of_block = _joined(x.mean(1, keepdim=True).expand_as(x) for x in squares)
        history.size.copy_(start.size_of_a_block((of_block / entries).sqrt(), options))
        if self.recipe.new_step:
            rms, peak = (
                (_joined(squares) / entries).sqrt(),
                _joined(x.abs().amax((2, 3)) for x in weights),
            )
            inputs = self.blocks.by_shape(lambda inputs, outputs: inputs)
            is_new = start.is_untrained(rms, peak, inputs, entries)
            history.squared_steps.masked_fill_(is_new, start.squared_steps_of_new(self.recipe))
            history.size.copy_(
                history.size.clamp(min=options.typical_size).where(is_new, history.size)
            )

    @classmethod
    def init(cls, batch: Tensor, options: AutoOptions) -> State:
        count, matrices, rows, cols = batch.shape
        rotated = range(2, options.constants.max_side + 1) if cls.rotates else range(0)
        momentum = batch.new_zeros(count, rows, matrices, cols).transpose(1, 2)
        state = eigenbasis.init(batch, rotated)._replace(momentum=momentum)
        return storage.narrowed(state) if cls.rotates and options.constants.is_narrow else state

    def mark_new_elements(self, is_new: Sequence[bool]) -> None:
        """In every block of so many elements, before the first step."""
        for x in self.blocks.split(self.history.squared_steps):
            if x.shape[1] == len(is_new):
                x[:, list(is_new)] = start.squared_steps_of_new(self.recipe)

    def kernel(self) -> Kernel | None:
        if self.scales.device.type not in kernel.DEVICES:
            return None
        return kernel.Kernel(
            self.blocks, [*self.history, self.scales], self.neighbours, self.options
        )

    def update(self, grad: Tensor, step: Step) -> None:
        blocks, history, recipe = self.blocks, self.history, self.recipe
        grads = blocks.gather(grad)
        norm = _joined(torch.linalg.vector_norm(x, dim=(2, 3)) for x in grads)
        active = norm.sign()
        step_size.restart(history, active, recipe)
        t = history.steps.add_(active).clamp(min=1)

        clipped, ratio = step_size.clip(norm, history, t, active, recipe)
        beta1 = (t / (t + recipe.momentum_warmup)).clamp_max_(self.options.momentum)
        pairs = zip(blocks.split(history.steps), blocks.split(active), strict=True)
        roots = [elements.sharing(*x, recipe) for x in pairs]
        for own, root in zip(blocks.split(beta1), roots, strict=True):
            elements.shorten_momentum(own, root, self.options.momentum)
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
        for x, factor, root in zip(found, blocks.split(factors), roots, strict=True):
            elements.add_shared_step(x.update.mul_(factor), root, self.neighbours, recipe)
        blocks.scatter([x.update for x in found], None, grad)

        momentum_norm = _joined(x.momentum_norm for x in found)
        agrees = step_size.agrees(clipped, momentum_norm, beta1, history, recipe)
        history.streak.lerp_((history.streak + 1) * (agrees & (ratio > recipe.jump)), active)
        history.momentum_norm.copy_(torch.where(active > 0, momentum_norm, history.momentum_norm))

    def is_refresh_due(self, steps: Any) -> Any:
        return (steps < self.recipe.first_refreshes) | (steps % self.options.period(steps) == 0)

    def refreshed(self, state: State) -> State:
        if not state.sides():
            return state
        return eigenbasis.refreshed(storage.widened(state, self.scales.dtype))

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

    def is_refresh_due(self, steps: Any) -> Any:
        return False

    def _measure(self, weights: list[Tensor], entries: Tensor) -> None:
        rms = (_joined(x.square().sum((2, 3)) for x in weights) / entries).sqrt()
        self.history.size.copy_(start.size_of_a_vector(rms, entries, self.options))


Auto.entrywise = Entrywise


def _joined(numbers: Iterable[Tensor]) -> Tensor:
    """[count, elements] of each batch -> [matrices]."""
    return torch.cat([x.reshape(-1) for x in numbers])
