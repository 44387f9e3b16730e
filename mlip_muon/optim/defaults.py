"""Fill in the options that a group leaves to the optimizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.elementwise import AdamWRule, SGDRule
from mlip_muon.optim.groups import Group
from mlip_muon.optim.options import check_options
from mlip_muon.optim.rule import Rule

REST_RULES: dict[str, type[Rule]] = {"adamw": AdamWRule, "sgd": SGDRule}
INHERITED = ("lr", "anneal", "weight_decay")  # by the rest, from the matrices


class Defaults(NamedTuple):
    """What the optimizer was given: all options of its matrix rule, and any for the rest."""

    matrix_rule: str
    matrix: dict[str, Any]
    rest: dict[str, Any]
    adamw: Mapping[str, Any] = {}

    def complete(self, given: Group, where: str) -> Group:
        """The group with its rule and all that rule's options, checked."""
        group = dict(given)
        rest_rule = self.rest.get("rule", "adamw")
        names = [self.matrix_rule] if group["use_muon"] else list(REST_RULES)
        name = group.get("rule", self.matrix_rule if group["use_muon"] else rest_rule)
        if name not in names:
            raise ValueError(f"rule of {where} is {name!r}. It must be {' or '.join(names)}.")
        defaults = self.matrix
        if not group["use_muon"]:
            defaults = {key: value for key, value in self.matrix.items() if key in INHERITED}
            defaults |= REST_RULES[name].defaults | dict(self.adamw if name == "adamw" else {})

        # Options of a group that was split by shape: each part leaves those of the other.
        shared, either = group.pop("shared", {}), {*self.matrix, *AdamWRule.defaults}
        group = {k: v for k, v in shared.items() if k in defaults or k not in either} | group
        options = dict(defaults)
        for layer in (self.rest, group) if name == rest_rule else (group,):
            if "lr" in layer and not group["use_muon"]:  # its own, which follows no other
                options |= {"lr_ratio": 1.0} | ({"anneal": 0.0} if "anneal" in options else {})
            options |= layer
        check_options(options, defaults, f"{where} ({name})")
        if isinstance(options["lr"], Tensor):  # schedulers write each group's rate in place
            options["lr"] = options["lr"].clone()
        plan = tuple((*e[:2], name, *e[3:]) for e in group.get("plan", ()))
        return options | {"rule": name, "plan": plan}
