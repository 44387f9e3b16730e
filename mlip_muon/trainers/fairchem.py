"""fairchem's training unit, with the model given to the optimizer in place of its parameters."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from mlip_muon.optim import Auto
from mlip_muon.trainers.keeping import start_options

__all__ = ["MLIPTrainEvalUnit"]


def MLIPTrainEvalUnit(
    job_config: Any, model: nn.Module, optimizer_fn: "partial[Any]", *rest: Any, **options: Any
) -> Any:
    """fairchem's class of this name. `optimizer_fn` is a `partial` of one of our optimizers."""
    from fairchem.core.units.mlip_unit import mlip_unit

    class Unit(mlip_unit.MLIPTrainEvalUnit):
        def _execute_load_state(self, checkpoint_location: str) -> None:
            self.load_state_dict(read_checkpoint(checkpoint_location, self.state_dict()))

    if optimizer_fn.func is Auto:
        is_trained = bool(getattr(model, "finetune_model_full_config", None))
        optimizer_fn = partial(optimizer_fn, **start_options(is_trained) | optimizer_fn.keywords)
    # With no `weight_decay` among its keywords, fairchem leaves the groups to us.
    make = partial(lambda params: optimizer_fn(model))
    return Unit(job_config, model, make, *rest, **options)


def read_checkpoint(location: str, fresh: dict[str, Any]) -> dict[str, Any]:
    """A unit's stored state, read into that of a fresh one.

    torch reads only the keys and shapes that it is given. The optimizer's follow from its options,
    which a fresh one may not share, so they are taken from the checkpoint's own index.
    """
    reader = dcp.FileSystemReader(location)
    index = reader.read_metadata()
    parts: dict[str, dict[Any, Any]] = defaultdict(lambda: defaultdict(dict))
    for key, item in index.state_dict_metadata.items():
        match index.planner_data[key]:
            case "unit_state", "optim", part, owner, name:
                parts[part][owner][name] = _room_for(item)
    groups = [group for _, group in sorted(parts["param_groups"].items())]
    state = fresh | {"optim": {"state": dict(parts["state"]), "param_groups": groups}}
    dcp.load({"unit_state": state}, storage_reader=reader)
    return state


def _room_for(item: Any) -> torch.Tensor | None:
    is_tensor = isinstance(item, dcp.TensorStorageMetadata)
    return torch.empty(item.size, dtype=item.properties.dtype) if is_tensor else None
