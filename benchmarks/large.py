"""Auto on a model of foundation size: beside its floor, the other SOAPs and a training step."""

import argparse
import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from ase.build import bulk
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import costs
from benchmarks.step import CONTENDERS, SOAPS, with_gradient
from benchmarks.timing import interleaved, print_row, set_up
from mlip_muon import Auto
from mlip_muon.data import make_graph
from mlip_muon.optim.structure.blocks import matrices
from mlip_muon.optim.structure.plan import Plan
from mlip_muon.potential import ModelConfig, Potential

Step = Callable[[], object]


def with_gradients(model: Potential) -> Potential:
    model = copy.deepcopy(model)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    return model


def training_step(model: Potential, cells: int) -> Step:
    """Energy, forces and their gradients, for a cube of copper."""
    atoms = bulk("Cu", cubic=True).repeat(cells)
    graph = make_graph(atoms, model.config.cutoff).to(model.shifts.device)
    return lambda: torch.autograd.grad(model(graph).forces.square().sum(), [*model.parameters()])


def peer_step(name: str, model: Potential, plan: Plan) -> Step:
    """The others cannot share a basis, so each element's matrix is a parameter of its own."""
    flat = [(model.get_parameter(x.name).flatten(), x.blocks) for x in plan]
    blocks = [y for p, its in flat for x in matrices(its) for y in p[x.positions()]]
    params = [with_gradient(x, x.device) for x in blocks if min(x.shape) > 1]
    rest = {"params": [with_gradient(torch.zeros(1), params[0].device)], "use_muon": False}
    return CONTENDERS[name]([{"params": params, "use_muon": True}, rest])[0].step


def shared(model: Potential, processes: int) -> Auto:
    """The optimizer of the process that has the largest tile, in a group that moves no data."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    return Auto(with_gradients(model), process_group=dist.group.WORLD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=160)
    parser.add_argument("--elements", type=int, default=89, help="Copper is always among them.")
    parser.add_argument("--peers", nargs="*", choices=SOAPS, default=list(SOAPS))
    parser.add_argument("--cells", type=int, default=2, help="Along each side of the copper.")
    parser.add_argument("--processes", type=int, default=64)
    parser.add_argument("--compile", action="store_true", help="Also time Auto(compile=True).")
    parser.add_argument("--rounds", type=int, default=3)
    options = set_up(parser)
    config = ModelConfig(layers=4, width=options.width, radial_width=64)
    last = max(options.elements, 29)
    model = Potential(config, range(last - options.elements + 1, last + 1)).to(options.device)
    optimizer = Auto(with_gradients(model))
    floor, atoms = costs.Floor(Auto(with_gradients(model), compile=False)), 4 * options.cells**3
    training = training_step(model, options.cells)
    with FlopCounterMode(display=False) as counter:
        training()
    print(f"{sum(p.numel() for p in model.parameters()):,} weights")
    print(str(optimizer.plan).splitlines()[-3])
    print(f"A step has {floor.flops / 1e9:.1f} GFLOP of products, and {floor.bytes / 1e6:.0f} MB.")
    print(f"Training has {counter.get_total_flops() / atoms / 1e9:.2f} GFLOP for each atom.")

    optimizers = {
        "auto": optimizer,
        f"auto, one of {options.processes}": shared(model, options.processes),
        "adamw": torch.optim.AdamW(with_gradients(model).parameters(), fused=True),
    }
    if options.compile:
        optimizers["auto-compiled"] = Auto(with_gradients(model), compile=True)
    for each in optimizers.values():
        costs.settle(each)
    steps = {name: each.step for name, each in optimizers.items()}
    for name in options.peers:
        steps[name] = peer_step(name, model, optimizer.plan)
        steps[name]()  # it finds its first bases in another way
    once = {"floor": floor.run, f"training on {atoms} atoms": training}
    calls = dict.fromkeys(steps, costs.PERIOD) | dict.fromkeys(once, 1)
    timings = interleaved(steps | once, options.rounds, calls.__getitem__)
    dist.destroy_process_group()
    timings["floor"] = timings["floor"].over(floor.period)
    print_row("step", "ms")
    for row in timings.items():
        print_row(*row)


if __name__ == "__main__":
    main()
