"""AdamW (Loshchilov and Hutter, arXiv 1711.05101), by torch's fused kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import (
    FLAG,
    FRACTION,
    POSITIVE,
    Options,
    Range,
    are,
    lr_ratio,
    option,
)
from mlip_muon.optim.rules.rule import Rule, Stage

BETAS = Range(lambda v: are(v, 2, FRACTION.accepts), f"two numbers, each {FRACTION.description}")


@dataclass(frozen=True)
class AdamWOptions(Options):
    lr_ratio: float = lr_ratio(0.3)
    betas: tuple[float, float] = option((0.9, 0.99), BETAS, "The past's shares.", scheduled=True)
    eps: float = option(1e-8, POSITIVE, "Added to the root of the second moment.", scheduled=True)
    amsgrad: bool = option(False, FLAG, "Whether to divide by the largest second moment so far.")

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """OneCycleLR and CyclicLR write `momentum` into every group."""
        first, second = values["betas"]
        return super().read({**values, "betas": (float(values.get("momentum", first)), second)})


class State(NamedTuple):
    """Of one parameter, or with a list in each field, of several."""

    step: Any
    exp_avg: Any
    exp_avg_sq: Any
    max_exp_avg_sq: Any


def init(weights: Tensor, options: AdamWOptions) -> State:
    step = weights.new_zeros((), dtype=torch.float32)
    largest = torch.zeros_like(weights) if options.amsgrad else None
    return State(step, torch.zeros_like(weights), torch.zeros_like(weights), largest)


def update(
    weights: list[Tensor],
    grads: list[Tensor],
    state: State,
    taken: Tensor,
    refused: Tensor,
    rate: Any,
    decay: float,
    options: AdamWOptions,
) -> tuple[list[Tensor], State]:
    """`taken` and `refused` are float32 scalars, of which one is 1 and the other 0."""
    _torch.add_all(state.step, taken, alpha=1.0)
    _torch.fused_adamw(
        weights,
        grads,
        state.exp_avg,
        state.exp_avg_sq,
        state.max_exp_avg_sq if options.amsgrad else [],
        state.step,
        lr=rate,
        beta1=options.betas[0],
        beta2=options.betas[1],
        weight_decay=decay,
        eps=options.eps,
        amsgrad=options.amsgrad,
        maximize=False,
        found_inf=refused,
    )
    return weights, state


ADAMW = Rule("adamw", AdamWOptions, fused=Stage(update, init))
