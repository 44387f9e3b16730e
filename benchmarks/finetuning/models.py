"""The foundation models, which come inside their packages."""

from typing import Any

from ase import Atoms
from torch import Tensor


class SevenNet:
    first_guess = 0.004  # Adam's rate in the package's fine-tuning preset
    huber = 0.01  # as there

    def __init__(self) -> None:
        from sevenn.util import load_checkpoint

        self.model = load_checkpoint("7net-0").build_model()
        self.model.set_is_batch_data(False)

    def graph(self, atoms: Atoms) -> Any:
        from sevenn.atom_graph_data import AtomGraphData
        from sevenn.train.dataload import unlabeled_atoms_to_graph

        return AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, self.model.cutoff))

    def predict(self, graph: Any) -> tuple[Tensor, Tensor]:
        """The energy per atom in eV, and [atoms, 3] forces in eV/Å."""
        output = self.model(graph.clone())
        forces = output["inferred_force"]
        return output["inferred_total_energy"].sum() / len(forces), forces


class CHGNet:
    first_guess = 0.002  # twice its trainer's default
    huber = 0.1  # its trainer's

    def __init__(self) -> None:
        import chgnet.model

        self.model = chgnet.model.CHGNet.load(model_name="0.3.0", verbose=False)

    def graph(self, atoms: Atoms) -> Any:
        from pymatgen.io.ase import AseAtomsAdaptor

        boxed = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
        if not atoms.pbc.any():
            boxed.center(vacuum=8.0)
        return self.model.graph_converter(AseAtomsAdaptor.get_structure(boxed))

    def predict(self, graph: Any) -> tuple[Tensor, Tensor]:
        output = self.model([graph], task="ef")
        return output["e"][0], output["f"][0]


MODELS = {"sevennet": SevenNet, "chgnet": CHGNet}
