"""Fill in the options that a group leaves to the optimizer, and check them."""

import math
import statistics
from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.groups.split import Group, check_supported, entries_of, matches_its_plan
from mlip_muon.optim.rules.adamw import AdamW
from mlip_muon.optim.rules.options import Option
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.rules.sgd import SGD
from mlip_muon.optim.stepping.schedule import COUNTERS
from mlip_muon.optim.stepping.stepper import CheckedGroup
from mlip_muon.optim.structure.layouts.registry import ROUTING
from mlip_muon.optim.structure.parameters import can_train
from mlip_muon.optim.structure.weights import sizes

FORMAT = 6  # of the optimizer's state
REST_RULES = {rule.name: rule for rule in (AdamW, SGD)}
SIZED = {"lr": 1, "anneal": -2}  # by this power of the weights' size, if no lr is given
INHERITED = ("lr", "anneal", "weight_decay")  # by the rest, from the matrices
# What a group records of its past, as it stands before the first step.
RECORD = {"format": FORMAT, "routing": ROUTING, "calls": 0}
RECORD |= {key: kind() for key, kind in COUNTERS.items()}
# Keys that describe a group, or that torch's schedulers keep in it.
BOOKKEEPING = {
    *("params", "param_names", "plan", "rule", "use_muon", "e3nn_reshaping", "name", *RECORD),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
}


class Defaults(NamedTuple):
    """What the optimizer was given: all options of its matrix rule, and any for the rest."""

    rule: type[Rule[Any]]
    matrix: dict[str, Any]
    rest: dict[str, Any]
    # An older pickle lacks those that follow.
    adamw: Mapping[str, Any] = {}  # where the optimizer's defaults are not AdamW's own
    may_be_sharded: bool = False
    elements: list[int] = []  # noqa: RUF012  # the model's atomic numbers, which no state holds

    def rule_of(self, group: Mapping[str, Any], where: str) -> type[Rule[Any]]:
        is_own = group["use_muon"] or self.rule.entrywise
        rules = {self.rule.name: self.rule} if is_own else REST_RULES
        default = self.rule.name if is_own else self.rest.get("rule", AdamW.name)
        if (name := group.get("rule", default)) not in rules:
            raise ValueError(f"rule of {where} is {name!r}. It must be {' or '.join(rules)}.")
        return rules[name]

    def readable(self, rule: type[Rule[Any]]) -> dict[str, Option]:
        """Its own options, those it inherits, and `momentum`, which schedulers write everywhere."""
        matrix = self.rule.options_type.declared()
        shared = {key: x for key, x in matrix.items() if key in (*INHERITED, "momentum")}
        return shared | rule.options_type.declared()

    def for_the_size_of(self, group: Group, keys: Iterable[str]) -> dict[str, float]:
        """A rule's own rate suits entries of size 1, and would dwarf smaller ones. So the group's
        smallest matrix decides, but for one that starts at about zero.
        """
        found = sizes(
            {p: x.blocks for p, x in entries_of(group).items() if x.blocks and can_train(p)}
        )
        if not found or "lr" in group | group.get("shared", {}):
            return {}
        least = min(x for x in found if x > statistics.median(found) / 100)
        size, own = 2.0 ** min(round(math.log2(least)), 0), self.rule.options_type.defaults()
        return {key: own[key] * size ** SIZED[key] for key in keys if key in own}

    def complete(self, given: Group, where: str) -> Group:
        """The group with its rule and all that rule's options, checked."""
        group, rule = dict(given), self.rule_of(given, where)
        defaults = self.matrix
        if rule is not self.rule:
            defaults = {key: value for key, value in self.matrix.items() if key in INHERITED}
            defaults |= rule.options_type.defaults() | dict(self.adamw if rule is AdamW else {})

        # Options of a group that was split by shape: each part leaves those of the other.
        shared, either = group.pop("shared", {}), {*self.matrix, *AdamW.options_type.declared()}
        group = {k: v for k, v in shared.items() if k in defaults or k not in either} | group
        options = dict(defaults)
        is_for_the_rest = rule.name == self.rest.get("rule", AdamW.name)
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
        entries = entries_of(group).values()
        plan = tuple(x._replace(rule=rule.for_blocks(bool(x.blocks)).name).plain() for x in entries)
        return options | {"rule": rule.name, "plan": plan} | RECORD

    def values(
        self, rule: type[Rule[Any]], group: Mapping[str, Any], where: str, read: bool = False
    ) -> Group:
        """The options that a step of this group goes by, checked."""
        readable = self.readable(rule)
        for key in (readable.keys() & {*INHERITED, *rule.options_type.declared()}) - group.keys():
            raise ValueError(f"{where} has no {key}. Give it one.")
        values = {key: group[key] for key in readable if key in group}
        for key, value in values.items():
            readable[key].check(key, value, where, read=read)
        if conflict := rule.options_type.read(values).conflict():
            raise ValueError(f"{conflict[0]} of {where} {conflict[1]}")
        return values

    def checked(self, group: Group, where: str, waiting: Container[Tensor]) -> CheckedGroup:
        """What a step needs of the group. Those that are `waiting` take no part."""
        if not matches_its_plan(group):
            raise ValueError(
                f"The parameters of {where} no longer match its plan. Add parameters with "
                "add_param_group, and make a new optimizer for other shapes."
            )
        rule = self.rule_of(group, where)
        entries = {p: entry for p, entry in entries_of(group).items() if p not in waiting}
        for p, entry in entries.items():
            check_supported(entry.name, p, self.may_be_sharded)
            if entry.rule != rule.for_blocks(bool(entry.blocks)).name:
                raise ValueError(
                    f"rule of {where} cannot change from {entry.rule} to {rule.name}. Make a new "
                    "optimizer."
                )
        values = {"lr_ratio": group.get("lr_ratio", 1.0)} | self.values(rule, group, where)
        values["elements"] = tuple(self.elements)
        entries = {p: entry for p, entry in entries.items() if p.numel()}
        return CheckedGroup(rule, values, entries, self.readable(rule))
