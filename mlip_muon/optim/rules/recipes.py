"""Auto's options, and the constants behind them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mlip_muon.optim.rules.options import (
    COUNT,
    FLAG,
    FRACTION,
    POSITIVE,
    Options,
    Range,
    decay,
    option,
    rate,
)


class Recipe(NamedTuple):
    """docs/method.md gives the reasons. A stored state names its recipe, so never edit one."""

    step: float = 0.085  # the first steps, as a share of the block's size
    vector: float = 0.15  # the factor on that for a readout
    gain: float = 0.15  # for a bias, a gain or a shift
    embedding: float = 1.5  # and for an element's embedding
    zero: float = 1e-3  # of the typical size, below which a block counts as starting at zero
    warmup: float = 10  # steps
    anneal: float = 35
    momentum_warmup: float = 5  # steps
    memory: float = 20  # steps, of the statistics
    clip: float = 1.5  # times the running length of the gradient
    jump: float = 4  # times that length, from which a gradient may belong to a new task
    agreement: float = 0.3  # the cosine with the momentum that it must also have
    patience: float = 8  # such gradients in a row, after which the block starts afresh
    power: float = 0.7
    floor: float = 3e-4
    spread: float = 0.3  # of the gradient's log length, from which the floor rises as its cube
    most_caution: float = 1  # the largest such rise
    first_refreshes: int = 5  # steps
    max_side: int = 256
    tile: int | None = None  # the side of a tile of a thin block; without it, no block is cut
    reach: float | None = None  # the most that one direction takes, in steps of an average one


_SCRATCH = Recipe(zero=1e-2, most_caution=12, tile=128)
_TUNING = Recipe(zero=1e-2, step=0.002, gain=0.015, warmup=5, first_refreshes=50, tile=256, reach=8)
RECIPES = {1: (Recipe(), Recipe()), 2: (_SCRATCH, _TUNING)}  # from scratch, and pretrained
KNOWN = Range(lambda v: v in RECIPES, f"at most {max(RECIPES)}; upgrade mlip-muon for a later one")


@dataclass(frozen=True)
class AutoOptions(Options):
    lr: float = rate(1.0, "A multiplier of the steps that it chooses, for a scheduler to drive.")
    weight_decay: float = decay()
    pretrained: bool = option(False, FLAG, "Whether the model is trained, and is to be fine-tuned.")
    lr_ratio: float = rate(1.0, "For a trainer whose rates are absolute.", argument=False)
    momentum: Tensor = option(0.985, FRACTION, "The past's share.", scheduled=True, argument=False)
    refresh: int = option(5, COUNT, "Steps between updates of the eigenbases.", argument=False)
    recipe: int = option(max(RECIPES), KNOWN, "The version of the constants.", argument=False)
    typical_size: float = option(1.0, POSITIVE, "Of the model's matrices.", argument=False)

    @property
    def constants(self) -> Recipe:
        return RECIPES[self.recipe][self.pretrained]
