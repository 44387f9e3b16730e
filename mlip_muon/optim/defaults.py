"""Fill in the options that a group leaves to the optimizer, and check them."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.engine.dials import CLOCK
from mlip_muon.optim.groups import Group
from mlip_muon.optim.rules.adamw import ADAMW
from mlip_muon.optim.rules.options import Option
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.rules.sgd import SGD
from mlip_muon.optim.structure.layouts.registry import ROUTING

FORMAT = 5  # of the optimizer's state
REST_RULES = {rule.name: rule for rule in (ADAMW, SGD)}
INHERITED = ("lr", "anneal", "weight_decay")  # by the rest, from the matrices
FROM_THE_HOST = ("lr", "typical_size")  # by a guest, from its group
# What a group records of its past, as it stands before the first step.
RECORD = {"format": FORMAT, "routing": ROUTING, "guests": (), "calls": 0}
RECORD |= {key: kind() for key, kind in CLOCK.items()}
# Keys that describe a group, or that torch's schedulers keep in it.
BOOKKEEPING = {
    *("params", "param_names", "plan", "rule", "use_muon", "e3nn_reshaping", "name", *RECORD),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
}


class Defaults(NamedTuple):
    """What the optimizer was given: all options of its matrix rule, and any for the rest."""

    rule: Rule
    matrix: dict[str, Any]
    rest: dict[str, Any]
    adamw: Mapping[str, Any] = {}  # where the optimizer's defaults are not AdamW's own

    def rule_of(self, group: Mapping[str, Any], where: str) -> Rule:
        is_own = group["use_muon"] or self.rule.unblocked
        rules = {self.rule.name: self.rule} if is_own else REST_RULES
        default = self.rule.name if is_own else self.rest.get("rule", ADAMW.name)
        if (name := group.get("rule", default)) not in rules:
            raise ValueError(f"rule of {where} is {name!r}. It must be {' or '.join(rules)}.")
        return rules[name]

    def labelled(self, entry: Any, group: Mapping[str, Any]) -> Any:
        """A plain entry, with the name of the rule that it has in this group."""
        rule = self.rule_of(group, entry[0]).for_blocks(bool(entry[-1]))
        return (*entry[:2], rule.name, *entry[3:])

    def declared(self, rule: Rule) -> dict[str, Option]:
        matrix = self.rule.options.declared()
        return {key: x for key, x in matrix.items() if key in INHERITED} | rule.options.declared()

    def readable(self, rule: Rule) -> dict[str, Option]:
        """With `momentum`, which schedulers write into every group."""
        matrix = self.rule.options.declared()
        return {key: matrix[key] for key in matrix.keys() & {"momentum"}} | self.declared(rule)

    def complete(self, given: Group, where: str) -> Group:
        """The group with its rule and all that rule's options, checked."""
        group, rule = dict(given), self.rule_of(given, where)
        defaults = self.matrix
        if rule is not self.rule:
            defaults = {key: value for key, value in self.matrix.items() if key in INHERITED}
            defaults |= rule.options.defaults() | dict(self.adamw if rule is ADAMW else {})

        # Options of a group that was split by shape: each part leaves those of the other.
        shared, either = group.pop("shared", {}), {*self.matrix, *ADAMW.options.declared()}
        group = {k: v for k, v in shared.items() if k in defaults or k not in either} | group
        options = dict(defaults)
        is_for_the_rest = rule.name == self.rest.get("rule", ADAMW.name)
        for layer in (self.rest, group) if is_for_the_rest else (group,):
            if "lr" in layer and rule is not self.rule:  # its own, which follows no other
                options |= {"lr_ratio": 1.0} | ({"anneal": 0.0} if "anneal" in options else {})
            options |= layer
        where = f"{where} ({rule.name})"
        for key in options.keys() - defaults.keys() - BOOKKEEPING:
            near = get_close_matches(str(key), defaults, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(defaults)}."
            raise ValueError(f"{key!r} is not an option of {where}. {hint}")
        self.values(rule, options, where, read=True)
        # Schedulers write each group's tensors in place.
        options |= {k: v.clone() for k, v in options.items() if isinstance(v, Tensor)}
        plan = tuple(self.labelled(entry, group) for entry in group.get("plan", ()))
        return options | {"rule": rule.name, "plan": plan} | RECORD

    def values(self, rule: Rule, group: Mapping[str, Any], where: str, read: bool = False) -> Group:
        """The options that a step of this group goes by, checked."""
        for key in self.declared(rule).keys() - group.keys():
            raise ValueError(f"{where} has no {key}. Give it one.")
        readable = self.readable(rule)
        values = {key: group[key] for key in readable if key in group}
        for key, value in values.items():
            readable[key].check(key, value, where, read=read)
        if conflict := rule.options.read(values).conflict():
            raise ValueError(f"{conflict[0]} of {where} {conflict[1]}")
        return values
