"""Steps per second of silicon dynamics, beside NequIP's calculator at the same architecture."""

import argparse
from functools import partial

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator

from benchmarks import costs, peers
from benchmarks.timing import interleaved, print_row, set_up
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.potential import ModelConfig, Potential


def nequip_calculator(config: ModelConfig, device: torch.device) -> Calculator:
    from nequip.integrations.ase import NequIPCalculator

    model = peers.timing_peer(config, [14]).to(device).eval().requires_grad_(False)
    return NequIPCalculator(model, device, transforms=peers.transforms([14], config.cutoff))


def step(calculator: Calculator, atoms: Atoms, rng: np.random.Generator) -> None:
    """Atoms move by 0.004 Å along each axis, as in a femtosecond at 600 K."""
    atoms.rattle(0.004, rng=rng)
    torch.set_default_dtype(torch.float64)  # NequIP needs it, and ours does not mind
    calculator.get_forces(atoms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cells", nargs="+", type=int, default=[2, 5, 11], help="Cubes of 8 atoms a side."
    )
    modes = ["eager", "compiled"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="Of ours.")
    parser.add_argument("--layers", type=int, default=ModelConfig.layers)
    parser.add_argument("--width", type=int, default=ModelConfig.width)
    parser.add_argument("--rounds", type=int, default=3)
    options = set_up(parser)
    config, device = ModelConfig(layers=options.layers, width=options.width), options.device
    model = Potential(config, [14])
    calculators = {
        f"ours, {mode}": PotentialCalculator(model, device, compile=mode == "compiled")
        for mode in options.modes
    } | {"NequIP, eager": nequip_calculator(config, device)}
    print_row("atoms", "calculator", "ms a step", "steps/s", "peak MiB")
    for cells in options.cells:
        atoms, rng = bulk("Si", cubic=True).repeat(cells), np.random.default_rng(0)
        steps = {name: partial(step, each, atoms.copy(), rng) for name, each in calculators.items()}
        if cells == options.cells[0]:
            interleaved(steps, 2, lambda name: 1)  # compile
        peaks = {
            name: costs.kernels_and_peak(each, device.type == "cuda")[1]
            for name, each in steps.items()
        }
        for name, timing in interleaved(
            steps, options.rounds, lambda _, n=cells: 1 + 64 // n**3
        ).items():
            print_row(len(atoms), name, timing, f"{1 / timing.median:.3g}", peaks[name] >> 20)


if __name__ == "__main__":
    main()
