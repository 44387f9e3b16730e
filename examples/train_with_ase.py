"""The whole pipeline: make data with ASE, train in a hand-written loop, run dynamics."""

import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet

from mlip_muon import Auto
from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import Dataset, statistics
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.training import evaluate

rng = np.random.default_rng(0)
torch.manual_seed(0)


def rattled_copper():
    atoms = bulk("Cu", a=rng.uniform(3.5, 3.7), cubic=True)
    atoms.rattle(rng.uniform(0.02, 0.15), rng=rng)
    atoms.calc = EMT()  # your DFT code goes here
    atoms.calc = SinglePointCalculator(
        atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces()
    )
    return atoms


frames = [rattled_copper() for _ in range(50)]
config = ModelConfig(cutoff=4.0, layers=2, l_max=1, width=16)
dataset = Dataset(frames[:40], config.cutoff)
model = Potential(config, *statistics(dataset))

epochs, batch_size = 20, 4
optimizer = Auto(model)
steps = epochs * len(dataset) // batch_size
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
for _ in range(epochs):
    for indices in dataset.partition(rng.permutation(len(dataset)), batch_size):
        graph, labels = dataset.batch(indices)
        prediction = model(graph)
        loss = (prediction.forces - labels.forces).norm(dim=1).mean()
        loss = loss + 0.1 * (prediction.energy - labels.energy).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
print(f"force RMSE on unseen frames: {evaluate(model, frames[40:])['forces_rmse']:.4f} eV/Å")

atoms = bulk("Cu", cubic=True).repeat(2)
atoms.rattle(0.05, rng=rng)
atoms.calc = PotentialCalculator(model)
start = atoms.get_total_energy()
VelocityVerlet(atoms, 2 * units.fs).run(100)
print(f"energy drift in 0.2 ps: {abs(atoms.get_total_energy() - start) / len(atoms):.6f} eV/atom")
