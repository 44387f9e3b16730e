"""The public optimizers."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.keeping import Keep, Keeping
from mlip_muon.optim.engine.schedule import next_rate
from mlip_muon.optim.engine.stepper import Stepper
from mlip_muon.optim.optimizer import BlockOptimizer, Params
from mlip_muon.optim.rules import muon, soap
from mlip_muon.optim.rules.auto import kernel
from mlip_muon.optim.rules.auto import rule as auto
from mlip_muon.optim.rules.auto.elements import MANY
from mlip_muon.optim.rules.auto.recipes import AutoOptions
from mlip_muon.optim.rules.muon import MuonOptions
from mlip_muon.optim.rules.soap import SOAPOptions
from mlip_muon.optim.structure.plan import Entry, Plan

ADAMS_RATES = 0.03  # a multiplier up to this is more likely a rate that was meant for Adam


def _arguments(names: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in names.items() if key not in ("self", "__class__", "keep")}


class Auto(BlockOptimizer):
    """The optimizer that needs no tuning. It chooses each block's steps from that block's size.

    Args:
        params: The model. Or groups, from `param_groups`. Or bare parameters, of which the 2-D
            ones are taken as matrices.
        lr: A multiplier of the steps that it chooses, for a scheduler to drive.
        weight_decay: Decoupled weight decay. Biases, norms and gains get none.
        pretrained: Whether the model is trained, and is to be fine-tuned.
        keep: The result of `remember`. Steps then go around what the model knew.
        compile: Whether to compile the step: on a CPU as a C++ kernel, and on a GPU, but for the
            refresh, into one graph.
        process_group: Processes that train one model, under DDP or `fully_shard`; "world" for
            all. Each then computes and stores only its share, so save after
            `consolidate_state_dict()`, or with `torch.distributed.checkpoint`.

    Attributes:
        new_elements: For each element of a pretrained model, whether it was added since. Set it
            before the first step, and those take long steps.
    """

    rule = auto.Auto
    new_elements: Sequence[bool] = ()
    _has_warned = False

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        *,
        weight_decay: float | Tensor = 0.0,
        pretrained: bool = False,
        keep: Keep | None = None,
        compile: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__(**_arguments(locals()))
        self._check_multiplier("lr")
        self.keep = keep

    @property
    def keep(self) -> Keep | None:
        """It may also be set, for a trainer that loads the weights after it makes this."""
        return self._keep

    @keep.setter
    def keep(self, keep: Keep | None) -> None:
        self._keeping = None if keep is None else Keeping.of(keep, self._names())
        self._keep = keep
        if keep is not None and not any(x["pretrained"] for x in self.param_groups):
            warnings.warn(
                "keep cannot hold back the steps of a run from scratch. Add pretrained=True.",
                stacklevel=3,
            )

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        is_fused = self._matrices()[0].device.type in kernel.DEVICES
        compiled = "a C++ kernel" if is_fused else "a compiled graph"
        plan, count = super().plan, len(self._defaults.elements)
        remarks = dict(plan.remarks)
        for group in self.param_groups:
            if count >= MANY and AutoOptions.read(group).constants.shared:
                for entry in map(Entry.from_plain, group["plan"]):
                    if any(block.shape[0] == count for block in entry.blocks):
                        said = remarks[entry.name], "shares steps across the periodic table"
                        remarks[entry.name] = "; ".join(filter(None, said))
        step = compiled if self._binding.compile else "torch's operators"
        return replace(plan, remarks=remarks, step=step)

    def _start(self, stepper: Stepper) -> None:
        for _, driver in stepper.drivers:
            cast(auto.Auto, driver.rule).mark_new_elements(self.new_elements)

    def _check_multiplier(self, key: str) -> None:
        """It asks for a schedule's peak, since a warm-up may start anywhere."""
        groups = [group | {"lr": group[key]} for group in self.param_groups if key in group]
        peak = max(map(next_rate, groups), default=0)
        if 0 < peak <= ADAMS_RATES and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Auto's lr multiplies the steps that it chooses, so {key}={peak:g} makes them "
                f"{1 / peak:.0f} times too short. Use 1, and let a scheduler lower it from there.",
                stacklevel=3,
            )

    def _before_first_step(self) -> None:
        """The typical size is the median of the matrices' root mean squares, zeros aside."""
        self._check_multiplier("max_lr")
        weights = [p for p in self._matrices() if _torch.has_values(p)]
        means = [_torch.whole(_torch.local(p), p).square().mean().cpu().double() for p in weights]
        sizes = [
            x**0.5 for x in (torch.stack(means).tolist() if means else ()) if 0 < x < torch.inf
        ]
        for options in self._defaults.matrix, *self.param_groups:
            options["typical_size"] = statistics.median_high(sizes or [1.0])


class Muon(BlockOptimizer):
    """Muon on every matrix block of a model, and AdamW on the rest.

    Args:
        params: The model. Or groups, from `param_groups`, NequIP or Allegro. Or bare parameters,
            of which the 2-D ones are taken as matrices.
        lr: The learning rate. The default suits weights of size 1, as e3nn's are.
        ns_steps: Newton–Schulz steps. They, `coefficients` and `precision` are `orthogonalize`'s.
        weight_decay: Decoupled weight decay. Biases, norms and gains get none.
        momentum: The past's share in the momentum.
        nesterov: Whether the update looks one step ahead.
        average: Momentum as a moving average, or else as a classical sum.
        dampening: The gradient's share that a classical sum leaves out.
        scale: The factor for a block's shape: adam, original, spectral, nequip or none.
        adam: Options for the rest: `lr` or `lr_ratio`, `weight_decay`, `betas`, `eps`, `amsgrad`.
            With `"rule": "sgd"` they take momentum SGD: `momentum`, `dampening`, `nesterov`.
        compile: Whether to compile the step, into one graph.
    """

    rule = muon.Muon

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = MuonOptions.lr,
        *,
        ns_steps: int = MuonOptions.ns_steps,
        coefficients: Any = MuonOptions.coefficients,
        precision: str = MuonOptions.precision,
        weight_decay: float | Tensor = MuonOptions.weight_decay,
        momentum: float | Tensor = MuonOptions.momentum,
        nesterov: bool = MuonOptions.nesterov,
        average: bool = MuonOptions.average,
        dampening: float = MuonOptions.dampening,
        scale: str = MuonOptions.scale,
        adam: Mapping[str, Any] | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals()))


class SOAP(BlockOptimizer):
    """SOAP on every matrix block of a model, and AdamW on the rest.

    `params`, `weight_decay`, `momentum`, `adam` and `compile` are as for `Muon`. `adam` also takes
    `anneal`, and its `lr_ratio` is 0.15 by default.

    Args:
        lr: The learning rate before annealing, on the scale of `Muon`'s.
        anneal: The rate is `lr / (1 + anneal × the sum of its earlier squares)`.
        momentum_warmup: The momentum of step t is at most t / (t + this).
        beta2: The past's share in second moments and covariances.
        power: Of the second moment in the divisor. Adam's is 0.5.
        eps: The floor of that moment's root, relative to the largest.
        refresh: Steps between updates of the eigenbases.
        max_side: The longest side that is rotated. It bounds the cost.
        orthogonalize: Whether to orthogonalize the update, as Muon does.
    """

    rule = soap.SOAP
    adamw_defaults: ClassVar = {"lr_ratio": 0.15}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = SOAPOptions.lr,
        *,
        anneal: float | Tensor = SOAPOptions.anneal,
        weight_decay: float | Tensor = SOAPOptions.weight_decay,
        momentum: float | Tensor = SOAPOptions.momentum,
        momentum_warmup: float = SOAPOptions.momentum_warmup,
        beta2: float = SOAPOptions.beta2,
        power: float = SOAPOptions.power,
        eps: float = SOAPOptions.eps,
        refresh: int = SOAPOptions.refresh,
        max_side: int = SOAPOptions.max_side,
        orthogonalize: bool = SOAPOptions.orthogonalize,
        adam: Mapping[str, Any] | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(**_arguments(locals()))
