"""fairchem's training unit, with the model given to the optimizer in place of its parameters."""

from functools import partial
from typing import Any

from torch import nn

from mlip_muon.optim import Auto

__all__ = ["MLIPTrainEvalUnit"]


def MLIPTrainEvalUnit(
    job_config: Any, model: nn.Module, optimizer_fn: "partial[Any]", *rest: Any, **options: Any
) -> Any:
    """fairchem's class of this name. `optimizer_fn` is a `partial` of one of our optimizers."""
    from fairchem.core.units.mlip_unit import mlip_unit

    if optimizer_fn.func is Auto and getattr(model, "finetune_model_full_config", None):
        optimizer_fn = partial(
            optimizer_fn, pretrained=optimizer_fn.keywords.get("pretrained", True)
        )
    # With no `weight_decay` among its keywords, fairchem leaves the groups to us.
    make = partial(lambda params: optimizer_fn(model))
    return mlip_unit.MLIPTrainEvalUnit(job_config, model, make, *rest, **options)
