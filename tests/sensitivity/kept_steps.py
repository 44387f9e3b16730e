"""Given a folder and a rank. Two processes remember other structures, and train on others."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from mlip_muon import Auto, remember
from tests.sensitivity.pairs import Pairs, dimers

folder, rank, found = sys.argv[1], int(sys.argv[2]), []
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
for group in None, torch.distributed.group.WORLD:
    model = DistributedDataParallel(Pairs().double(), find_unused_parameters=True)
    keep = remember(model, model, dimers(3 + rank, 5, 5))
    optimizer = Auto(model, pretrained=True, keep=keep, process_group=group)
    for _ in range(3):
        optimizer.zero_grad()
        model(dimers(1, 2, 2)[rank]).square().sum().backward()
        optimizer.step()
        drift = keep.drift()
    found.append((model.module.state_dict(), drift))
torch.save(found, f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
