"""An optimizer's signature and docstring, from the options of its rule."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mlip_muon.optim.rules.rule import Rule


def declare_arguments(cls: Any, rule: Rule, general: Callable[..., None]) -> None:
    """Give `cls` an `__init__` that takes just these options, and passes them all to `general`."""
    own = inspect.signature(general).parameters
    declared = {key: x for key, x in rule.options.declared().items() if x.argument}
    kind = inspect.Parameter.KEYWORD_ONLY
    options = {key: inspect.Parameter(key, kind, default=x.default) for key, x in declared.items()}
    lr = own["lr"].replace(default=options.pop("lr").default, annotation=float | Tensor)
    last = [
        own[key]
        for key in (("compile", "process_group") if rule.unblocked else ("adam", "compile"))
    ]
    signature = inspect.Signature([own["self"], own["params"], lr, *options.values(), *last])

    def __init__(*arguments: Any, **keywords: Any) -> None:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        general(*bound.args, **bound.kwargs)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    cls.__init__ = __init__
    lines = [f"    {key}: {x.meaning} It is {x.range.description}." for key, x in declared.items()]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), *lines])
