"""Part of the key of our records: a checksum of what an optimizer does, as the benchmarks run it.

A change of its code or of its constants outdates its rows, and no others.
"""

import zlib
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

DIGITS = 5  # rounding differs between machines from about the eighth on
LEAPS = {55: 95, 68: 395}  # of the count of steps, so that the refresh's later periods show


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Uniform, since `randn` takes other paths on other processors."""
    return torch.rand(like.shape, generator=generator, dtype=torch.float64) - 0.5


def trajectory(make: Callable[[nn.Module], torch.optim.Optimizer], is_trained: bool) -> Tensor:
    """The change of the weights in 80 steps, with spikes, absent elements and a new task."""
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        layers = nn.Embedding(20, 6), nn.Linear(140, 9), nn.Linear(9, 12), nn.Linear(12, 1)
    model = nn.ModuleList(layers).double()
    model.elements = range(19, 39)
    for p in model.parameters():
        p.data = 3.5 * _noise(p, generator) + is_trained
    optimizer, start = make(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    tasks = [_noise(p, generator) for p in model.parameters()]
    for step in range(80):
        for p, task in zip(model.parameters(), tasks, strict=True):
            noise = _noise(p, generator) * (100 if step == 12 else 2 ** (step % 3))
            p.grad = noise + task * (20 <= step < 35) - task * (step >= 45)
            p.grad *= torch.logspace(0, -3, p.shape[-1], dtype=p.dtype)  # steep and flat directions
            if step == 0:  # a spike in one direction
                p.grad.zero_().view(-1)[0] = 1e4
        model[0].weight.grad[step % 3] = 0
        for group in optimizer.param_groups:
            group["calls"] = LEAPS.get(step, group["calls"])
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start


def checksum(change: Tensor) -> int:
    sums = change.norm(), change @ _noise(change, torch.Generator().manual_seed(1))
    return zlib.crc32(" ".join(f"{x.item():.{DIGITS - 1}e}" for x in sums).encode())


@cache
def fingerprint(
    make: Callable[[nn.Module], torch.optim.Optimizer], is_trained: bool = False
) -> int:
    return checksum(trajectory(make, is_trained))
