"""The optimizer class: it holds state, validates, and hands the step to the rules."""

import logging
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlip_muon.compiler import require_compiler
from mlip_muon.optim.annealing import Annealing
from mlip_muon.optim.defaults import REST_RULES, Defaults
from mlip_muon.optim.groups import Group, check_supported, param_groups, with_plan
from mlip_muon.optim.matrix_rule import MatrixRule
from mlip_muon.optim.options import check_options, check_value, plain
from mlip_muon.optim.plan import Entry, Plan
from mlip_muon.optim.rule import Rule
from mlip_muon.optim.saved_state import FORMAT, check_plan, check_tensors, from_nequip, upgraded

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

logger = logging.getLogger("mlip_muon")


def _advance(rules: list[Rule], ok: Tensor) -> None:
    for rule in rules:
        rule.advance(ok.to(rule.device))


class BlockOptimizer(torch.optim.Optimizer):
    """One matrix rule on the blocks of a plan, and an elementwise rule on the rest."""

    matrix_rule: ClassVar[tuple[str, type[MatrixRule]]]
    adamw_defaults: ClassVar[dict[str, Any]] = {}  # where they are not the rule's own

    def __init__(
        self, params: Params, matrix: Mapping[str, Any], rest: Mapping[str, Any], compile: bool
    ) -> None:
        self._defaults = Defaults(
            self.matrix_rule[0], plain(matrix), plain(rest), self.adamw_defaults
        )
        self._compile, self._calls, self._skipped = compile, 0, torch.zeros((), dtype=torch.int64)
        self._annealing = Annealing()
        self._forget_rules()
        for is_matrix in True, False:  # so that an option is checked even if no group takes it
            self._defaults.complete({"use_muon": is_matrix}, "the optimizer")
        shared = {key: self._defaults.matrix[key] for key in ("lr", "momentum", "weight_decay")}
        super().__init__(param_groups(params) if isinstance(params, nn.Module) else params, shared)  # type: ignore[arg-type]
        if not any(group["use_muon"] for group in self.param_groups):
            raise ValueError(
                f"None of the parameters is a matrix. Give {type(self).__name__} the model in "
                "place of its parameters, so that it can find the blocks inside flat weights."
            )
        if compile:
            require_compiler(self.param_groups[0]["params"][0].device)
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            logger.info("%s plan:\n%s", type(self).__name__, self.plan)

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        return Plan(tuple(Entry.from_plain(e) for g in self.param_groups for e in g["plan"]))

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped, as a scalar on the parameters' device."""
        return self._skipped.clone()

    @torch.no_grad()
    def update_sizes(self) -> dict[str, Tensor]:
        """‖last update‖ / ‖weights‖ of each block, without weight decay, by parameter name."""
        rules = [rule for _, rule in self._current_rules() if isinstance(rule, MatrixRule)]
        return {name: sizes for rule in rules for name, sizes in rule.update_sizes().items()}

    def add_param_group(self, param_group: Group) -> None:
        """Without `use_muon`, a group is split into its 2-D parameters and the rest."""
        held = {p for group in self.param_groups for p in group["params"]}
        groups = [
            self._defaults.complete(group, f"group {len(self.param_groups) + k}")
            for k, group in enumerate(with_plan(param_group, len(held)))
        ]
        for group in groups:
            for p, entry in zip(group["params"], group["plan"], strict=True):
                if p in held or not p.is_leaf:
                    problem = "is already in another group" if p in held else "is not a leaf tensor"
                    raise ValueError(f"{entry[0]} {problem}. Remove it from this one.")
        self.param_groups.extend(groups)

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, skip: bool | Tensor = False
    ) -> Any:
        """Take one step, unless a gradient is not finite or `skip`, a bool or a scalar, is true."""
        loss = None
        if closure is not None:  # first: Lightning clips the gradients in it
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step(skip)
        return loss

    def _step(self, skip: bool | Tensor) -> None:
        pairs = self._current_rules()
        rules = [rule for _, rule in pairs]
        grads = [self._gradients(rule) for rule in rules]
        options = [self._annealing.step(*numbered) for numbered in enumerate(self.param_groups)]
        device = rules[0].device
        with torch.autocast(device.type, enabled=False):
            sizes = [
                r.prepare(x, options[k], self._calls)
                for (k, r), x in zip(pairs, grads, strict=True)
            ]
            ok = torch.stack([size.to(device) for size in sizes]).isfinite().all()
            if isinstance(skip, Tensor):
                ok &= skip.to(device).reshape(()).logical_not()
            elif skip:
                ok.zero_()
            self._advance(rules, ok)
            for rule in rules:
                rule.apply(ok.to(rule.device))
        self._skipped += ~ok
        self._calls += 1

    def _gradients(self, rule: Rule) -> list[Tensor | None]:
        grads = [p.grad for p in rule.params]
        for p, grad, entry, state in zip(rule.params, grads, rule.entries, rule.state, strict=True):
            if grad is None:
                continue
            if grad.layout != torch.strided:
                raise ValueError(
                    f"{entry.name} has a sparse gradient. Give its layer sparse=False."
                )
            if not self.state.get(p):  # as in torch, state appears with the first gradient
                self.state[p] = dict(state)
                self._published.add(p)
        return grads

    def _forget_rules(self) -> None:
        self._rules: list[tuple[int, Rule]] = []
        self._built_for: Any = None
        self._published: set[Tensor] = set()
        self._advance: Callable[[list[Rule], Tensor], None] = _advance

    def _current_rules(self) -> list[tuple[int, Rule]]:
        """Check every group, and follow what the user changed: options, devices or state."""
        if self._published and not any(self.state.values()):  # all was cleared: start afresh
            self._calls, self._annealing = 0, Annealing()
        signature = []
        for index, group in enumerate(self.param_groups):
            rule = self._rule_class(group)
            for key in rule.scheduled:
                if key in group and not isinstance(group[key], Tensor):
                    check_value(key, group[key], f"group {index}")
            known = self._defaults.matrix if group["use_muon"] else rule.defaults
            fixed = {key: group[key] for key in known if key not in rule.scheduled}
            signature.append((fixed, [(id(p), p.device, p.dtype) for p in group["params"]]))
        if signature != self._built_for:
            for index, (fixed, _) in enumerate(signature):
                check_options(fixed, fixed, f"group {index}")
            self._use(self._build(self.param_groups))
            self._built_for = signature
        for _, built in self._rules:
            self._adopt(built)
        return self._rules

    def _rule_class(self, group: Group) -> type[Rule]:
        return self.matrix_rule[1] if group["use_muon"] else REST_RULES[group["rule"]]

    def _build(self, groups: list[Group]) -> list[tuple[int, Rule]]:
        rules = []
        for index, group in enumerate(groups):
            alike: dict[Any, list[tuple[Tensor, Entry]]] = {}
            for p, fields in zip(group["params"], group["plan"], strict=True):
                check_supported(fields[0], p)
                alike.setdefault((p.device, p.dtype), []).append((p, Entry.from_plain(fields)))
            for members in alike.values():
                params, entries = zip(*members, strict=True)
                rules.append((index, self._rule_class(group)(list(params), entries, group)))
        return rules

    def _use(self, rules: list[tuple[int, Rule]]) -> None:
        self._forget_rules()
        self._rules = rules
        self._skipped = self._skipped.to(rules[0][1].device)
        if self._compile:
            # A code object of its own, or all optimizers would share one limit on recompiling.
            function = FunctionType(_advance.__code__.replace(), _advance.__globals__)
            self._advance = torch.compile(function, fullgraph=True, dynamic=False)

    def _adopt(self, rule: Rule) -> None:
        """Copy loaded or replaced state into the rule's tensors, which keep their place."""
        for p, own in zip(rule.params, rule.state, strict=True):
            public = self.state.get(p)
            if public:
                for key, tensor in own.items():
                    if public[key] is not tensor:
                        public[key] = tensor.copy_(public[key])
                        self._published.add(p)
            elif p in self._published:  # the user cleared it
                rule.reset(own)
                self._published.remove(p)

    def state_dict(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"calls": self._calls, "skipped": self._skipped}
        counts["travel"] = self._annealing.travel(len(self.param_groups))
        return super().state_dict() | {"mlip_muon": {"format": FORMAT, **counts}}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of the same plan. Any other is refused before anything is changed."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        saved = upgraded(saved) if "mlip_muon" in saved else from_nequip(saved, self.param_groups)
        check_plan(saved, self.param_groups)
        groups = [
            {**own, **stored, "params": own["params"], "plan": own["plan"]}
            for own, stored in zip(self.param_groups, saved["param_groups"], strict=True)
        ]
        for index, group in enumerate(groups):
            known = self._defaults.matrix if group["use_muon"] else self._rule_class(group).defaults
            options = {key: group[key] for key in (*known, "lr", "weight_decay")}
            check_options(options, options, f"saved group {index}")
        state = {
            p: dict(saved["state"][key])
            for own, stored in zip(groups, saved["param_groups"], strict=True)
            for p, key in zip(own["params"], stored["params"], strict=True)
            if saved["state"].get(key)
        }
        for _, rule in self._build(groups):
            check_tensors(rule, state)

        for own, group in zip(self.param_groups, groups, strict=True):
            if isinstance(own["lr"], Tensor):  # a captured CUDA graph points to it
                group["lr"] = own["lr"].fill_(group["lr"])
            elif isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].item()
            own.update(group)
        self.state.clear()
        self.state.update(state)
        self._current_rules()
        self._calls = saved["mlip_muon"]["calls"]
        self._annealing = Annealing(saved["mlip_muon"].get("travel", ()))
        self._skipped.fill_(int(saved["mlip_muon"]["skipped"]))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_defaults", "_compile", "_calls", "_skipped", "_annealing")
        return super().__getstate__() | {key: getattr(self, key) for key in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_annealing": Annealing()} | state)  # older pickles have none
        self._forget_rules()
