"""AdamW (Loshchilov and Hutter, arXiv 1711.05101), by torch's fused kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import (
    FLAG,
    FRACTION,
    POSITIVE,
    Options,
    Range,
    are,
    option,
    rate,
)
from mlip_muon.optim.rules.rule import Blocks, Rule, Step

BETAS = Range(lambda v: are(v, 2, FRACTION.accepts), f"two numbers, each {FRACTION.description}")


@dataclass(frozen=True)
class AdamWOptions(Options):
    lr_ratio: float = rate(0.3)
    betas: tuple[float, float] = option((0.9, 0.99), BETAS, on_host=True)
    eps: float = option(1e-8, POSITIVE, on_host=True)
    amsgrad: bool = option(False, FLAG)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """OneCycleLR and CyclicLR write `momentum` into every group."""
        first, other = values["betas"]
        return super().read({**values, "betas": (float(values.get("momentum", first)), other)})


class AdamW(Rule[AdamWOptions]):
    name, options_type = "adamw", AdamWOptions

    def __init__(self, blocks: Blocks, weights: Tensor, options: AdamWOptions) -> None:
        super().__init__(blocks, weights, options)
        self.steps = blocks.parameter_state("step")
        keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + options.amsgrad]
        moments = [blocks.views(blocks.entry_state(key)) for key in keys]
        self._state = *[*moments, []][:3], self.steps.unbind()

    def update(self, grad: Tensor, step: Step) -> None:
        self.steps.add_(step.taken)
        _torch.adam_update(
            self.blocks.views(grad), self._state, (1 - step.taken).float(), self.options
        )
