"""Auto: whitened momentum, in steps that are a share of each block's own size."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto import kernel, periodic_table, recipe, step_size
from mlip_muon.optim.rules.auto.matrices import Batched, Coefficients, joined
from mlip_muon.optim.rules.auto.recipe import AutoOptions
from mlip_muon.optim.rules.eigenbasis import State
from mlip_muon.optim.rules.rule import Blocks, Rule, Step

FEW_ENTRIES = 16  # fewer say little of how they were drawn


class AutoRule(Rule[AutoOptions]):
    """The elements of a block share its statistics, and each has its own momentum and history."""

    name, options_type, squares_gradient = "auto", AutoOptions, True
    stored_as: ClassVar = {"exp_avg_sq": "second"}
    rotates: ClassVar = True
    decay_rate = 0.01  # that of NequIP's and MACE's Adam, so that a weight decay carries over

    def __init__(self, blocks: Blocks, weights: Tensor, options: AutoOptions) -> None:
        super().__init__(blocks, weights, options)
        self.matrices = Batched(blocks)
        self.history = step_size.History(*map(blocks.matrix_state, step_size.STORED_AS))
        entries = blocks.by_shape(lambda inputs, outputs: inputs * outputs)
        outputs = blocks.by_shape(lambda inputs, outputs: outputs)
        is_readout = (outputs <= recipe.FEW_OUTPUTS) & self.rotates
        speeds = torch.ones_like(outputs).masked_fill_(outputs == 1, recipe.SLOW)
        self.scales = speeds * entries.sqrt()
        self.sharing = periodic_table.SharedSteps(blocks, entries, not options.pretrained)
        # Longer steps would blow up a hidden layer. The output is linear in a readout.
        self.longest = recipe.STEP / speeds * torch.where(is_readout, recipe.READOUT_ROOM, 1)

        squares = [x.square().sum((2, 3)) for x in blocks.gather(weights)]
        of_block = joined(x.mean(1, keepdim=True).expand_as(x) for x in squares)
        self.history.size.copy_(self._size((of_block / entries).sqrt(), entries, outputs))
        self.history.stretch.fill_(1)
        if options.pretrained:
            self.history.squared_steps.fill_(step_size.squared_steps_at(recipe.TRAINED_STEP))

    def _size(self, rms: Tensor, entries: Tensor, outputs: Tensor) -> Tensor:
        """Zeros, and a readout that is drawn small, are taken to become as large as the others."""
        typical = self.options.typical_size
        is_small = (rms == 0) | ((outputs == 1) & (not self.options.pretrained))
        return torch.where(is_small, rms.clamp(min=typical), rms)

    @classmethod
    def init(cls, batch: Tensor, options: AutoOptions) -> State:
        count, matrices, rows, cols = batch.shape
        momentum = batch.new_zeros(count, rows, matrices, cols).transpose(1, 2)
        rotated = range(2, recipe.TILE + 1) if cls.rotates else range(0)
        return eigenbasis.init(batch, rotated)._replace(momentum=momentum)

    def use_kernel(self) -> bool:
        if has_one := kernel.library(self.scales) is not None:
            self.matrices = kernel.Kernel(self.blocks, self.scales, self.sharing.are_mixed)
        return has_one

    def update(self, grad: Tensor, step: Step) -> None:
        history, options = self.history, self.options
        held, norm = self.matrices.read(grad)
        active = norm.sign()
        t = history.steps.add_(active).clamp(min=1)

        memory = t.clamp(max=recipe.MEMORY).reciprocal_()
        gain, ratio = step_size.clip(norm, history, t, active, memory)
        damping = step_size.damping(ratio, history, t, active)
        beta1 = (t / (t + recipe.WARMUP)).clamp_max_(options.momentum)
        mixing = self.sharing.mixing(history.steps, active, beta1, options.momentum)
        given = Coefficients(active, gain, active - active * beta1, memory, damping)
        held, found = self.matrices.direction(held, given)

        size = step_size.share_of_size(history, step.rate, active).mul_(history.size)
        longest = history.size.clamp(min=options.typical_size).mul_(self.longest)
        step_size.lengthen(history, found.slope, active, step, longest.div_(size * step.rate))
        # All of a step in one direction would go much too far.
        norm = found.norm.maximum((found.peak * self.scales).div_(recipe.REACH))
        factors = size.mul_(history.stretch).mul_(self.scales).div_(norm.clamp(min=1e-20))
        self.matrices.write(held, factors, mixing, grad)

    def is_refresh_due(self, steps: Any) -> Any:
        return (steps < recipe.FIRST_REFRESHES) | (steps % self.options.period(steps) == 0)

    def refresh(self, is_due: Tensor) -> None:
        self.matrices.refresh(is_due)

    @classmethod
    def tile(cls, inputs: int, outputs: int) -> tuple[int, int]:
        return (recipe.TILE, recipe.TILE) if cls.rotates else (inputs, outputs)


class Entrywise(AutoRule):
    """For biases, gains and shifts: the same, with no rotation and no tiles. Each is a column."""

    name, rotates = "entrywise", False

    def _size(self, rms: Tensor, entries: Tensor, outputs: Tensor) -> Tensor:
        """A bias may start at zero, and a shift at 1000 eV. Neither tells how far it must move,
        which is as far as a gain of 1 does, or as the matrices do.
        """
        low, high = sorted((1.0, self.options.typical_size))
        is_telling = (entries >= FEW_ENTRIES) & (rms > 0)
        return torch.where(is_telling, rms, rms.clamp(min=low)).clamp(max=high)

    def is_refresh_due(self, steps: Any) -> Any:
        return False


AutoRule.entrywise = Entrywise


def start_long(state: Mapping[str, Tensor], typical_size: float) -> None:
    """Edit the first state of a new layer among trained ones. It is taken to grow as they have,
    up to twofold: further apart, they were drawn in other ways.
    """
    for key, x in state.items():
        if key.startswith("travel_"):
            x.zero_()
        elif key.startswith("size_"):
            x.mul_((typical_size / x).clamp_(1, 2))


def start_long_for(state: Mapping[str, Tensor], elements: Sequence[bool]) -> None:
    """The same for these elements, in every block that has a matrix for each."""
    for key, x in state.items():
        if key.startswith("travel_") and x.shape[1] == len(elements):
            x[:, list(elements)] = 0
