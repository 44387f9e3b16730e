"""Run by test_sharing.py under torchrun: `shared_steps.py FOLDER FIRST_STEP`."""

import copy
import io
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from mlip_muon import SOAP, Auto
from tests.optim.reference import Count
from tests.optim.test_sharing import (
    LAST,
    MIDDLE,
    SKIPPED,
    Gapped,
    Network,
    assert_close,
    assert_sizes_are_those_of_the_change,
    build,
    state_keys,
    state_size,
    train,
)

dist.init_process_group("gloo")
folder, first = Path(sys.argv[1]), int(sys.argv[2])
world, rank = dist.group.WORLD, dist.get_rank()

for kind in "ddp", "fsdp":
    model = Network()
    if kind == "fsdp":
        fully_shard(model.wide)
        fully_shard(model)
        for cls in Auto, SOAP:
            with pytest.raises(ValueError, match=r"is sharded.*process_group"):
                cls(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = build(model, process_group=world)
    if first:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / kind)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    train(model, optimizer, range(first, LAST if first else MIDDLE), may_skip=rank == 1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if not first:
        dcp.save(state, checkpoint_id=folder / kind)
    found = {
        "weights": {k: getattr(x, "full_tensor", x.clone)() for k, x in state["model"].items()},
        "state": state_size(optimizer),
        "sizes": optimizer.update_sizes(),
        "skipped": optimizer.skipped_steps,
        "share": copy.deepcopy(optimizer.state_dict()),
    }
    optimizer.consolidate_state_dict(to=1)
    found["whole"] = copy.deepcopy(optimizer.state_dict())
    with Count() as count:
        optimizer.step()
    assert state_keys(optimizer.state_dict()) == state_keys(found["share"])  # it is out of date
    for key in "share", "whole":
        if key == "share" or rank != 1:
            with pytest.raises(RuntimeError, match=r"share.*consolidate_state_dict"):
                torch.save(found[key], io.BytesIO())
            found[key]["state"] = {k: dict(x) for k, x in found[key]["state"].items()}
    found["collectives"] = sum(
        name.startswith(("allreduce", "allgather", "alltoall")) for name in count.names
    )
    torch.save(found, folder / f"{kind}-{first}-{rank}.pt")
with pytest.raises(TypeError, match="share"):
    copy.deepcopy(optimizer)
with pytest.raises(ValueError, match="Give a rank"):
    optimizer.consolidate_state_dict(to=world.size())

# A whole state gives each process its share. Thawing a layer then moves tiles among them.
models, optimizers = [Network(), Network()], []
for model, group in zip(models, (None, "world"), strict=True):
    model.wide.requires_grad_(False)
    optimizers.append(build(model, process_group=group))
train(models[0], optimizers[0], range(MIDDLE))
models[1].load_state_dict(models[0].state_dict())
train(models[1], optimizers[1], [SKIPPED])
optimizers[1].consolidate_state_dict()
optimizers[1].load_state_dict(optimizers[0].state_dict())
assert state_size(optimizers[1]) < state_size(optimizers[0])
assert state_keys(optimizers[1].state_dict()) < state_keys(optimizers[0].state_dict())
for steps in range(MIDDLE, MIDDLE + 2), range(MIDDLE + 2, LAST):
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, steps)
        model.wide.requires_grad_(True)
    assert_close(*(model.state_dict() for model in models))

# The dense copy of a tile has entries that the matrix lacks.
found = []
for model, group in (Gapped(), None), (Gapped(), world), (fully_shard(Gapped()), world):
    found.append(assert_sizes_are_those_of_the_change(model, Auto(model, process_group=group)))
assert_close(found[1:], found[:1] * 2)

# More processes than matrices.
layer = nn.Linear(3, 3, bias=False)
nn.init.ones_(layer.weight).grad = torch.ones(3, 3)
with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as summed:
    Auto(layer, process_group=world).step()
assert (layer.weight < 1).all()
# The flag, and the weights once with their zero: uneven shares add no traffic.
assert [call.args[0].numel() for call in summed.call_args_list] == [1, 10]
dist.destroy_process_group()
