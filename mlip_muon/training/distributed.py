"""The processes of a run, as `torchrun` starts them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlip_muon.errors import InputError
from mlip_muon.potential.device import choose_device


@dataclass(frozen=True)
class Team:
    """This process's place among all. `group` talks on the CPU, so that no GPU has to wait."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wrap(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes, on the CPU."""
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def anyone(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.total(torch.tensor(int(flag))))

    def from_leader(self, function: Any) -> Any:
        """Call `function` in the first process alone, and give all its result or its refusal."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = function()
            except InputError as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, group=self.group)
        if outcome[1]:
            raise InputError(outcome[1])
        return outcome[0]


@contextmanager
def joined(device_name: str) -> Iterator[Team]:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    finally:
        if ours:
            dist.destroy_process_group()
