"""Auto's options, and the constants behind them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.rules.options import (
    COUNT,
    FLAG,
    FRACTION,
    POSITIVE,
    Options,
    Range,
    option,
    rate,
)


class Recipe(NamedTuple):
    """docs/method.md gives the reasons. A stored state names its recipe, so never edit one."""

    step: float = 0.085  # the first steps, as a share of the block's size
    readout: float = 0.15  # the factor on that for a readout
    gain: float = 0.15  # for a bias, a gain or a shift
    embedding: float = 1.5  # and for an element's embedding
    zero: float = 1e-2  # of the typical size, below which a block counts as starting at zero
    warmup: float = 10  # steps
    anneal: float = 35
    momentum_warmup: float = 5  # steps
    memory: float = 20  # steps, of the statistics
    clip: float = 1.5  # times the running norm of the gradient
    jump: float = 4  # times that norm, from which a gradient may belong to a new task
    agreement: float = 0.3  # the cosine with the momentum that it must also have
    patience: float = 8  # such gradients in a row, after which the block starts afresh
    power: float = 0.7
    damping: float = 3e-4
    spread: float = 0.3  # of the gradient's log norm, from which the damping rises as its cube
    most_damping: float = 12  # the largest such rise
    first_refreshes: int = 5  # steps
    settled: int | None = 100  # steps; then, and at four times as many, the refresh period doubles
    is_narrow: bool = True  # whether the state of float32 matrices is stored in 16 bits
    max_side: int = 256
    tile: int | None = 128  # the side of a tile of a thin block; without it, no block is cut
    reach: float | None = None  # the most that one direction takes, in steps of an average one
    shared: float = 2  # the factor on the step that many elements share
    new_step: float | None = None  # the first steps of an untrained matrix among trained ones


SCRATCH = Recipe()
TUNING = Recipe(
    step=0.002,
    gain=0.015,
    warmup=5,
    most_damping=1,
    first_refreshes=50,
    max_side=128,
    reach=8,
    shared=0,
    new_step=0.25,
)
RECIPES = {4: (SCRATCH, TUNING)}  # `legacy` adds the older ones
KNOWN = Range(lambda v: v in RECIPES, f"at most {max(RECIPES)}; upgrade mlip-muon for a later one")


@dataclass(frozen=True)
class AutoOptions(Options):
    lr: float = rate(1.0)
    weight_decay: float = rate(0.0)
    pretrained: bool = option(False, FLAG)
    lr_ratio: float = rate(1.0)  # for a trainer whose rates are absolute
    momentum: Tensor = option(0.985, FRACTION, scheduled=True)
    refresh: int = option(5, COUNT)  # steps between updates of the eigenbases, at first
    recipe: int = option(max(RECIPES), KNOWN)
    typical_size: float = option(1.0, POSITIVE)  # of the entries of the model's matrices

    @property
    def constants(self) -> Recipe:
        return RECIPES[self.recipe][self.pretrained]

    def period(self, steps: Any) -> Any:
        """Of the refresh, after so many steps. Annealed steps turn the bases more slowly."""
        if not (settled := self.constants.settled):
            return self.refresh
        return self.refresh * (1 + (steps >= settled)) * (1 + (steps >= 4 * settled))
