"""The public optimizers."""

import statistics
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, ClassVar

from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.groups.split import entries_of
from mlip_muon.optim.optimizer import BlockOptimizer, Params
from mlip_muon.optim.rules.auto import kernel
from mlip_muon.optim.rules.auto.periodic_table import MANY
from mlip_muon.optim.rules.auto.recipe import AutoOptions
from mlip_muon.optim.rules.auto.rule import AutoRule, start_long, start_long_for
from mlip_muon.optim.rules.muon import MuonOptions, MuonRule
from mlip_muon.optim.rules.soap import SOAPOptions, SOAPRule
from mlip_muon.optim.stepping.keeping import Keeping, MemoryLike
from mlip_muon.optim.stepping.parts import state_sizes
from mlip_muon.optim.stepping.schedule import next_rate
from mlip_muon.optim.structure.layouts.registry import CONTRACTION
from mlip_muon.optim.structure.plan import Entries, Entry, Plan
from mlip_muon.optim.structure.weights import are_trained, new_layers, sizes

ADAMS_RATES = 0.03  # a multiplier up to this is more likely a rate that was meant for Adam


def _arguments(names: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in names.items() if key not in ("self", "__class__", "keep")}


def _has_many_elements(entry: Entry, count: int) -> bool:
    return count >= MANY and any(x.shape[0] == count < prod(x.shape) for x in entry.blocks)


def _memory(entries: Entries) -> str:
    counts = {p: sum(state_sizes(x, AutoRule, AutoOptions())) for p, x in entries.items()}
    own = sum(count * p.dtype.itemsize for p, count in counts.items())
    ratio = own / max(sum(2 * p.numel() * p.dtype.itemsize for p in entries), 1)
    return f"State: {sum(counts.values()):,} numbers, {ratio:.2f} times AdamW's memory"


class Auto(BlockOptimizer):
    """The optimizer that needs no tuning. It finds the length of each block's steps.

    Args:
        params: The model. Or groups, from `param_groups`. Or bare parameters, of which the 2-D
            ones are taken as matrices.
        lr: A multiplier of the steps that it chooses, for a scheduler to drive.
        weight_decay: Decoupled weight decay. Biases, norms and gains get none.
        pretrained: Whether the weights are trained, so that steps must start short. By default,
            the first step finds that out.
        keep: The result of `remember`. Steps then go around what the model knew.
        compile: By default, a CPU takes a C++ kernel if it can be built. With True, a GPU's step
            is compiled too, into one graph. With False, the step is torch's operators.
        process_group: Processes that train one model, under DDP or `fully_shard`; "world" for
            all. Each then computes and stores only its share, so save after
            `consolidate_state_dict()`, or with `torch.distributed.checkpoint`.

    Attributes:
        new_elements: For each element of a trained model, whether it was added since. Set it
            before the first step, and their matrices start with long steps.
    """

    rule = AutoRule
    new_elements: Sequence[bool] = ()
    # Of the first step: what it found, and the options in which it filled in `pretrained`.
    _found: tuple[bool, str] | None = None
    _filled: Sequence[dict[str, Any]] = ()

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        *,
        weight_decay: float | Tensor = 0.0,
        pretrained: bool | None = None,
        keep: MemoryLike | None = None,
        compile: bool | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(**_arguments(locals()))
        self._check_multiplier("lr")
        self.keep = keep

    @property
    def keep(self) -> MemoryLike | None:
        """It may also be set, for a trainer that loads the weights after it makes this."""
        return self._keep

    @keep.setter
    def keep(self, keep: MemoryLike | None) -> None:
        if keep is not None and all(x["pretrained"] is False for x in self.param_groups):
            raise ValueError(
                "keep cannot hold back the long steps of a run from scratch. Give it before the "
                "first step, and leave out pretrained=False."
            )
        self._keeping = None if keep is None else Keeping.of(keep, self._names())
        self._keep = keep

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        # Only a step may read sharded weights, since all processes must take part.
        may_read = not any(map(_torch.is_sharded, self._matrices()))
        plan, (is_trained, start) = super().plan, self._start(may_read)
        new = new_layers(self._matrices()) if is_trained and may_read else ()
        entries, remarks = self._trained(), {}
        for p, entry in entries.items():
            said = [plan.remarks[entry.name], "new, so steps start long" * (p in new)]
            if not is_trained and _has_many_elements(entry, len(self._defaults.elements)):
                said.append("shares steps across the periodic table")
            remarks[entry.name] = "; ".join(filter(None, said))
        notes = _memory(entries), f"Weights: {start}", f"Step: {self._path()}"
        return Plan(plan.entries, remarks, notes)

    def _path(self) -> str:
        compile = self._binding.compile
        if compile is not False and kernel.library(next(iter(self._matrices()))):
            return "a C++ kernel"
        return "a compiled graph" if compile else "torch's operators"

    def _start(self, may_read: bool) -> tuple[bool, str]:
        """Whether the weights count as trained, and the plan's words for that."""
        given = {group["pretrained"] for group in self.param_groups}
        if None not in given:
            if self._filled and self._found and self._found[0] in given:
                return self._found
            is_trained, reason = any(given), f"pretrained={any(given)}"
        elif self._keeping:
            is_trained, reason = True, "keep is given"
        elif may_read:
            is_trained, reason = are_trained(self._matrices()), "found from the weights"
        else:
            return False, "the first step finds out whether they are trained"
        steps = "trained, so steps start short" if is_trained else "new, so steps start long"
        return is_trained, f"{steps} ({reason})"

    def _check_multiplier(self, key: str) -> None:
        """It asks for a schedule's peak, since a warm-up may start anywhere."""
        groups = [group | {"lr": group[key]} for group in self.param_groups if key in group]
        if 0 < (peak := max(map(next_rate, groups), default=0)) <= ADAMS_RATES:
            raise ValueError(
                f"{key}={peak:g} looks like a learning rate for Adam. Auto chooses its own steps, "
                f"and {key} multiplies them. Use 1, and let a scheduler lower it from there."
            )

    def _before_first_step(self) -> None:
        """It runs again as long as no parameter has had a gradient."""
        self._check_multiplier("max_lr")
        groups = [self._defaults.matrix, *self.param_groups]
        for group in self._filled:
            group["pretrained"] = None
        self._found = self._start(may_read=True)
        self._filled = [group for group in groups if group["pretrained"] is None]
        for group in self._filled:
            group["pretrained"] = self._found[0]
        # MACE's contractions are several parameters under e3nn, and one under cuEquivariance.
        entries = entries_of(*self.param_groups).items()
        maps = {p: x.blocks for p, x in entries if x.blocks and x.reason != CONTRACTION.reason}
        typical = statistics.median_high(sizes(maps) or [1.0])
        for group in groups:
            group["typical_size"] = typical
        self._tell(f"The weights are {self._found[1]}.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.state:  # a group that is added later goes by what this run found
            found = {key: self.param_groups[0][key] for key in ("pretrained", "typical_size")}
            self._defaults.matrix.update(found)

    def _begin(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        groups = [x for x in self.param_groups if x["pretrained"]]
        typical = {p: x["typical_size"] for x in groups for p in x["params"] if p in states}
        for p in new_layers(self._matrices()).intersection(typical) if typical else ():
            start_long(states[p], typical[p])
        for p in typical if any(self.new_elements) else ():
            start_long_for(states[p], self.new_elements)


class Muon(BlockOptimizer):
    """Muon on every matrix block of a model, and AdamW on the rest.

    Args:
        params: The model. Or groups, from `param_groups`, NequIP or Allegro. Or bare parameters,
            of which the 2-D ones are taken as matrices.
        lr: The learning rate. The default is 0.1 for weights of size 1, as e3nn's are, and as much
            smaller as the model's are.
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

    rule = MuonRule

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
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
        lr: The learning rate before annealing. The default is four times `Muon`'s.
        anneal: The rate is `lr / (1 + anneal × the sum of its earlier squares)`. The default
            is 1, or what anneals a smaller default `lr` alike.
        momentum_warmup: The momentum of step t is at most t / (t + this).
        beta2: The past's share in second moments and covariances.
        power: Of the second moment in the divisor. Adam's is 0.5.
        eps: The floor of that moment's root, relative to the largest.
        refresh: Steps between updates of the eigenbases.
        max_side: The longest side that is rotated. It bounds the cost.
        orthogonalize: Whether to orthogonalize the update, as Muon does.
    """

    rule = SOAPRule
    adamw_defaults: ClassVar = {"lr_ratio": 0.15}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        *,
        anneal: float | Tensor | None = None,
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
