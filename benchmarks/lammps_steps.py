"""The time of a step of silicon in LAMMPS. Start it with mpirun, on any number of processes."""

import argparse
import time
from pathlib import Path

import torch
from lammps import lammps

from mlip_muon.allocator import keep_freed_memory
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.engines.lammps import external_forces

MODEL = Path(__file__).parents[1] / "models/silicon.safetensors"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=14, help="Along each edge, of 8 atoms each.")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    lmp, n = lammps(cmdargs=["-log", "none", "-screen", "none"]), options.cells
    lmp.commands_string(f"""
        units metal
        atom_modify map yes sort 0 0
        lattice diamond 5.47
        region box block 0 {n} 0 {n} 0 {n}
        create_box 1 box
        create_atoms 1 box
        mass 1 28.085
        velocity all create 600 1
        fix 1 all nve
    """)
    with external_forces(lmp, PotentialCalculator(MODEL), ["Si"]):
        lmp.command("run 1")
        start = time.perf_counter()
        lmp.command(f"run {options.steps} pre no")
        seconds, energy = (time.perf_counter() - start) / options.steps, lmp.get_thermo("pe")
    if lmp.extract_setting("world_rank") == 0:
        print(
            f"{lmp.get_natoms():,} atoms on {lmp.extract_setting('world_size')} processes: "
            f"{seconds:.2f} s a step, and {energy:.3f} eV at the end"
        )
