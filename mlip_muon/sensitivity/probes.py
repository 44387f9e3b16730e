"""Gradients of a model's forces by its weights."""

from collections.abc import Callable, Sequence

import torch
from ase import Atoms
from torch import Tensor

from mlip_muon.errors import InputError

Forces = Callable[[Atoms], Tensor]  # -> [atoms, 3] in eV/Å, with their graph
Predictor = Callable[[Atoms], tuple[Tensor, Tensor]]  # the energy in eV, and such forces


def forces_only(predict: Predictor) -> Forces:
    return lambda atoms: predict(atoms)[1]


def checked_forces(forces: Forces, atoms: Atoms, needs_graph: bool = True) -> Tensor:
    """What the user's function gives for this structure."""
    with torch.enable_grad():
        found = forces(atoms)
    if not isinstance(found, Tensor) or found.shape != (len(atoms), 3):
        given = f"shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise InputError(
            f"forces(atoms) gave {given} for {atoms.get_chemical_formula()}. It must return a "
            f"tensor of shape [{len(atoms)}, 3]."
        )
    if needs_graph and not found.requires_grad:
        raise InputError(
            "forces(atoms) gave forces without a graph. Put the model in training mode, take the "
            "energy's gradient with create_graph=True, and do not detach the result."
        )
    return found


def probe(forces: Tensor, weights: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """The gradient by each weight of the forces times random signs. The graph is kept.

    The mean outer product of such probes is the Gauss–Newton matrix of the squared force error.
    """
    signs = torch.randint(2, forces.shape, generator=generator, device="cpu").to(forces) * 2 - 1
    grads = torch.autograd.grad(forces, weights, signs, retain_graph=True, allow_unused=True)
    if all(grad is None for grad in grads):
        raise InputError(
            "forces(atoms) does not depend on the model's trainable weights. Let it call this "
            "very model, and take the energy's gradient with create_graph=True."
        )
    return [torch.zeros_like(w) if x is None else x for w, x in zip(weights, grads, strict=True)]
