"""Train on cold copper, heat it until the model is guessing, label those frames, and fine-tune."""

from contextlib import suppress

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin

from mlip_muon.calculator import PotentialCalculator, TooUncertain
from mlip_muon.cli import main as mlip_muon
from mlip_muon.potential import load_potential
from mlip_muon.training import evaluate

rng = np.random.default_rng(0)
crystal = bulk("Cu", cubic=True).repeat((2, 1, 1))


def label(frames, path):
    for atoms in frames:
        atoms.calc = EMT()  # your DFT code goes here
        atoms.get_forces()
    ase.io.write(path, frames)


def rattled(count, size):
    frames = [crystal.copy() for _ in range(count)]
    for atoms in frames:
        atoms.rattle(size, rng=rng)
    return frames


def run(command):
    if status := mlip_muon(command.split()):
        raise SystemExit(status)


label(rattled(16, 0.03), "cold.xyz")
label(rattled(10, 0.1), "test.xyz")
small = "--model.cutoff 3.5 --model.layers 2 --model.l-max 1 --model.width 8"
run(f"train cold.xyz --out first --epochs 12 {small}")

atoms, visited = crystal.copy(), []
atoms.calc = PotentialCalculator("first/model.safetensors", error_limit="auto", check_every=20)
dynamics = Langevin(atoms, 5 * units.fs, temperature_K=2000, friction=0.05, fixcm=False, rng=rng)
dynamics.attach(lambda: visited.append(atoms.copy()), interval=2)
with suppress(TooUncertain):  # from there on, the frames would be nonsense
    dynamics.run(100)
ase.io.write("visited.xyz", visited)

run(f"select first/model.safetensors visited.xyz --count {min(len(visited), 6)} --out next.xyz")
label(ase.io.read("next.xyz", ":"), "hot.xyz")
run("train cold.xyz hot.xyz --out second --init first/model.safetensors")

for name in "first", "second":
    errors = evaluate(load_potential(f"{name}/model.safetensors"), "test.xyz")
    print(f"force RMSE of the {name} model on hot frames: {errors['forces_rmse']:.3f} eV/Å")
