"""Auto's options, and the constants behind them. docs/method.md gives the reasons."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mlip_muon.optim.rules.options import COUNT, FRACTION, POSITIVE, Options, Range, option, rate

# The length of a step, as a share of the block's size
STEP = 0.085  # the first steps of new weights, and the longest of any
TRAINED_STEP = 0.002  # the first steps of trained weights
SLOW = 0.15  # the factor on those for a readout, a bias, a gain or a shift
WARMUP = 5  # steps, of the step and of the momentum
ANNEAL = 35
REACH = 8  # the most that one direction takes, in steps of an average one

# Lengthening
VOTES = 10  # steps over which the sign of the slope is averaged
MAJORITY = 0.4  # the mean sign above which a step grows
GROWTH = 1.1
SHRINKAGE = 0.995  # where the mean sign is below 0
FEW_OUTPUTS = 4  # with at most so many, a matrix is taken for a readout
READOUT_ROOM = 100  # how much longer than others a readout's steps may become

# The direction
MEMORY = 20  # steps, of the statistics
CLIP = 1.5  # times the running norm of the gradient
SPIKE = 4  # the first gradient counts as at most so many times the second
POWER = 0.7
DAMPING = 3e-4
SPREAD = 0.3  # of the gradient's log norm, from which the damping rises as its cube
MOST_DAMPING = 12  # the largest such rise
SHARED = 2  # the factor on the step that many elements share

# The eigenbases
TILE = 128  # the longest side
FIRST_REFRESHES = 50  # steps, each with a refresh, since a short run has few gradients
SETTLED = 100  # steps; then, and at four times as many, the period of the refresh doubles


MAYBE = Range(lambda v: v is None or isinstance(v, bool), "True, False or None")


@dataclass(frozen=True)
class AutoOptions(Options):
    lr: float = rate(1.0)
    weight_decay: float = rate(0.0)
    pretrained: bool | None = option(None, MAYBE)  # None until the first step has seen the weights
    lr_ratio: float = rate(1.0)  # for a trainer whose rates are absolute
    momentum: Tensor = option(0.985, FRACTION, scheduled=True)
    refresh: int = option(5, COUNT)  # steps between updates of the eigenbases, at first
    typical_size: float = option(1.0, POSITIVE)  # of the entries of the model's matrices

    def period(self, steps: Any) -> Any:
        """Of the refresh, after so many steps. Annealed steps turn the bases more slowly."""
        return self.refresh * (1 + (steps >= SETTLED)) * (1 + (steps >= 4 * SETTLED))
