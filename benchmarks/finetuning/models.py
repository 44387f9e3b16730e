"""The foundation models, which come inside their packages."""

from collections.abc import Sequence
from typing import Any

import torch
from ase import Atoms
from torch import Tensor, nn

from benchmarks.acceleration.models import sevennet
from mlip_muon import accelerate


class SevenNet:
    first_guess = 0.004  # Adam's rate in the package's fine-tuning preset
    huber = 0.01  # as there
    last_layers = r"^([34]_|reduce_)"  # two of five, and the readout

    def __init__(self) -> None:
        self.model, self.batch, _ = sevennet()
        accelerate(self.model, quiet=True)

    @property
    def head(self) -> nn.Module:
        """Two of e3nn's linear maps."""
        return nn.ModuleList(x for name, x in self.model.named_children() if "reduce_" in name)

    def graph(self, atoms: Atoms) -> Any:
        return atoms  # its graph takes a thirtieth of a step

    def predict(self, graphs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """[frames] energies in eV/atom, and [atoms, 3] forces in eV/Å."""
        batch = self.batch(graphs)
        output = self.model(batch)
        return output["inferred_total_energy"] / batch["num_atoms"], output["inferred_force"]


class CHGNet:
    first_guess = 0.002  # twice its trainer's default
    huber = 0.1  # its trainer's
    last_layers = r"^(atom_conv_layers\.[23]|bond_conv_layers\.2|readout_norm|mlp)\."  # two of four

    def __init__(self) -> None:
        import chgnet.model

        self.model = chgnet.model.CHGNet.load(model_name="0.3.0", verbose=False)

    def graph(self, atoms: Atoms) -> Any:
        from pymatgen.io.ase import AseAtomsAdaptor

        boxed = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
        if not atoms.pbc.any():
            boxed.center(vacuum=8.0)
        return self.model.graph_converter(AseAtomsAdaptor.get_structure(boxed))

    def predict(self, graphs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        output = self.model(list(graphs), task="ef")
        return output["e"], torch.cat(output["f"])


MODELS = {"sevennet": SevenNet, "chgnet": CHGNet}
