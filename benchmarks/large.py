"""Auto's step and state on a model of foundation size, beside its floor and the other SOAPs."""

import argparse

import torch
from ase.build import bulk
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import costs
from benchmarks.step import CONTENDERS, SOAPS, with_gradient
from benchmarks.timing import interleaved, print_row, set_up
from mlip_muon import Auto
from mlip_muon.data import make_graph
from mlip_muon.optim.rules.recipes import AutoOptions
from mlip_muon.optim.structure.blocks import matrices
from mlip_muon.potential import ModelConfig, Potential

PERIOD = AutoOptions.refresh


def training_flops(model: Potential) -> float:
    """For each atom of copper: energy, forces and their gradients."""
    graph = make_graph(bulk("Cu", cubic=True), model.config.cutoff).to(model.shifts.device)
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(model(graph).forces.square().sum(), [*model.parameters()])
    return counter.get_total_flops() / len(graph.numbers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=160)
    parser.add_argument("--peers", nargs="*", choices=SOAPS, default=list(SOAPS))
    parser.add_argument("--rounds", type=int, default=3)
    options = set_up(parser)
    config = ModelConfig(layers=4, width=options.width, radial_width=64)
    model = Potential(config, range(1, 90)).to(options.device)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    optimizer = Auto(model, 1e-4)
    print(f"{sum(p.numel() for p in model.parameters()):,} weights")
    print(str(optimizer.plan).splitlines()[-1])
    steps = {"auto": optimizer.step}
    for _ in range(PERIOD):
        optimizer.step()
    with FlopCounterMode(display=False) as counter:
        for _ in range(PERIOD):
            optimizer.step()
    steps["floor"] = costs.floor(optimizer, PERIOD)
    print(f"{counter.get_total_flops() / PERIOD / 1e9:.1f} GFLOP of products a step")
    print(f"{training_flops(model) / 1e9:.2f} GFLOP of products to train on one atom")

    # The others cannot share a basis, so each element's matrix is a parameter of its own.
    flat = [(model.get_parameter(x.name).flatten(), x.blocks) for x in optimizer.plan]
    blocks = [y for p, its in flat for x in matrices(its) for y in p[x.positions()]]
    for name in options.peers:
        groups = [
            {"params": [with_gradient(x, options.device) for x in blocks if min(x.shape) > 1]}
        ]
        groups[0]["use_muon"] = True
        rest = {"params": [with_gradient(torch.zeros(1), options.device)], "use_muon": False}
        steps[name] = CONTENDERS[name]([*groups, rest])[0].step
        steps[name]()  # it finds its first bases in another way
    print_row("optimizer", "ms")
    calls = dict.fromkeys(steps, PERIOD) | {"floor": 1}
    for name, timing in interleaved(steps, options.rounds, calls.__getitem__).items():
        print_row(name, timing._make(x * calls[name] / PERIOD for x in timing))


if __name__ == "__main__":
    main()
