"""The selectors of `include`, `exclude` and `only`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from mlip_muon.optim.structure.parameters import (
    named_parameters,
    parameters_by_name,
    parameters_by_type,
)

# A regular expression, a module class, a parameter, {"type": class name} or {"name": full name}.
Selector = str | re.Pattern[str] | type | Tensor | Mapping[str, str]


def select(
    model: nn.Module,
    option: str,
    selectors: Iterable[Selector] | Selector | None,
    objection: Callable[[Tensor], str | None],
) -> set[Tensor]:
    """The selected parameters. Each selector must find one to which there is no objection."""
    if selectors is None:
        return set()
    if isinstance(selectors, str | re.Pattern | type | Tensor | Mapping):
        selectors = [selectors]
    chosen: set[Tensor] = set()
    labels: set[str] = set()
    for selector in selectors:
        label, found = _find(model, selector)
        if label in labels:
            raise ValueError(f"{option} lists {label} twice. Remove the duplicate.")
        labels.add(label)
        if not found:
            raise ValueError(
                f"{option}: {label} selects no parameter of the model. print(make_plan(model)) "
                "lists the names; a class name is written {'type': 'Name'}."
            )
        objections = {name: objection(p) for name, p in found.items()}
        if all(objections.values()):
            causes = "; ".join(f"{name} {why}" for name, why in list(objections.items())[:5])
            raise ValueError(f"{option}: {label} cannot be used: {causes}. Remove it.")
        chosen.update(found.values())
    if not labels:
        raise ValueError(f"{option} is empty. Select something, or leave the option out.")
    return chosen


def _find(model: nn.Module, selector: Any) -> tuple[str, dict[str, Tensor]]:
    if isinstance(selector, str | re.Pattern):
        return repr(selector), parameters_by_name(model, selector)
    if isinstance(selector, type):
        return repr(selector), parameters_by_type(model, selector)
    if isinstance(selector, Tensor):
        found = {name: p for name, p in named_parameters(model).items() if p is selector}
        return next(iter(found), f"a tensor of shape {list(selector.shape)}"), found
    if isinstance(selector, Mapping) and list(selector) == ["type"]:
        return f"type {selector['type']}", parameters_by_type(model, selector["type"])
    if isinstance(selector, Mapping) and list(selector) == ["name"]:
        return selector["name"], parameters_by_name(model, f"^{re.escape(selector['name'])}$")
    raise ValueError(
        f"{selector!r} is no selector. Give a regular expression, a module class, a parameter, "
        "{'type': 'ClassName'} or {'name': 'full.name'}."
    )
