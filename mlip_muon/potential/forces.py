"""Our potential's forces, as `ErrorBars` and `remember` take them."""

from ase import Atoms
from torch import Tensor

from mlip_muon.data.dataset import check_elements
from mlip_muon.data.neighbours import make_graph
from mlip_muon.potential.derivatives import differentiate
from mlip_muon.potential.model import Potential
from mlip_muon.sensitivity.probes import Forces, Predictor, forces_only


def forces_of(model: Potential) -> Forces:
    """`forces(atoms)`: [atoms, 3] in eV/Å, with their graph while any weight is trainable."""
    return forces_only(predictor_of(model))


def predictor_of(model: Potential) -> Predictor:
    def predict(atoms: Atoms) -> tuple[Tensor, Tensor]:
        check_elements(atoms.numbers, model.elements)
        graph = make_graph(atoms, model.config.cutoff).to(model.shifts.device)
        is_trainable = any(p.requires_grad for p in model.parameters())
        return differentiate(model.atom_energies, graph, model.dtype, is_trainable)[:2]

    return predict
