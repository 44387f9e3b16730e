"""A NequIP-style potential."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

import torch
from ase.data import covalent_radii
from torch import Tensor, nn

from mlip_muon.compiler import BuildError
from mlip_muon.data.graph import Graph
from mlip_muon.nn.angular import SphericalHarmonics
from mlip_muon.nn.convolution import Convolution
from mlip_muon.nn.interaction import Edges, Interaction
from mlip_muon.nn.linear import IrrepsLinear
from mlip_muon.nn.radial import radial_basis
from mlip_muon.potential.config import ModelConfig
from mlip_muon.potential.derivatives import Prediction, differentiate
from mlip_muon.potential.limits import Limits, pair_kinds, per_atom, tapered
from mlip_muon.potential.repulsion import core_share, usual_core, zbl

# What the weights mean. It is part of the state dict, so that they keep that meaning.
# Revision 1 has Bessel functions, and divides messages by the neighbours rather than their root.
REVISION = 2
_say_once = cache(logging.getLogger(__name__).warning)


class Potential(nn.Module):
    """Energy, forces and stress of molecules and periodic cells, invariant under O(3).

    Args:
        config: The architecture.
        elements: Atomic numbers.
        shifts: The energy of each element's isolated atom, in eV.
        scale: The size of a typical force, in eV/Å.
        neighbours: The mean number of neighbours within the cutoff.
        repulsion: Whether atoms that are far too close repel as nuclei do. A state dict that is
            loaded brings its own answer.
    """

    shifts: Tensor
    scale: Tensor
    neighbours: Tensor
    numbers: Tensor
    revision: Tensor
    radii: Tensor | None  # [elements] in Å; None without repulsion
    core: Tensor | None  # [elements, elements] in Å: inside it, a pair's learnt part fades into ZBL
    limits: Limits | None  # of its data; `train` sets them, for a model with repulsion
    card: dict[str, Any]  # what `train` says of it, as JSON

    def __init__(
        self,
        config: ModelConfig,
        elements: Sequence[int],
        shifts: Sequence[float] | None = None,
        scale: float = 1.0,
        neighbours: float = 20.0,
        repulsion: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.elements = config, tuple(map(int, elements))
        shifts = [0.0] * len(elements) if shifts is None else shifts
        for name, value in {"shifts": shifts, "scale": scale, "neighbours": neighbours}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.register_buffer("numbers", torch.tensor(self.elements), persistent=False)
        self.register_buffer("revision", torch.tensor(REVISION))
        radii = torch.tensor(covalent_radii[list(self.elements)]) if repulsion else None
        self.register_buffer("radii", radii)
        self.register_buffer("core", None if radii is None else usual_core(radii, config.cutoff))
        self.register_module("limits", None)
        self.card = {}

        radial = [config.radial_basis] + [config.radial_width] * config.radial_depth
        degrees = [0] + [config.l_max] * (config.layers - 1) + [0]
        self.embedding = nn.Embedding(len(elements), config.width)
        # With no bias and no first self-connection, a lone atom's energy is exactly its shift.
        layers = [
            Interaction(
                config.width,
                (degrees[k], config.l_max, degrees[k + 1]),
                radial,
                elements=len(elements) if k else 0,
            )
            for k in range(config.layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.harmonics = SphericalHarmonics(config.l_max)
        self.readout = IrrepsLinear(f"{config.width}x0e", "0e")

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    def forward(self, graph: Graph) -> Prediction:
        """In training mode the result can be differentiated by the weights.

        An element that the model does not know gives a NaN energy: a check would stall the GPU.
        """
        return differentiate(self.atom_energies, graph, self.dtype, self.training)

    def atom_energies(
        self, graph: Graph, exchange: Callable[[list[Tensor]], list[Tensor]] | None = None
    ) -> Tensor:
        """[atoms] in eV. Float64, since float32 has steps of 1 meV at 10⁴ eV.

        Between two layers, `exchange` may put in the features of atoms that others compute.
        """
        is_element = graph.numbers.unsqueeze(-1) == self.numbers
        one_hot = is_element.to(self.dtype)
        lengths = graph.vectors.square().sum(-1).sqrt()
        is_first = self.revision == 1
        cutoff, limits = self.config.cutoff, self.limits
        held = lengths if limits is None else limits.held(lengths, pair_kinds(graph, self.numbers))
        basis = radial_basis(held, cutoff, self.config.radial_basis, is_first)
        shifts = (is_element * self.shifts).sum(-1) / is_element.sum(-1)  # 0 / 0 if unknown
        fixed = shifts
        if self.core is not None:
            core = self.core.flatten().to(self.dtype)[pair_kinds(graph, self.numbers)]
            share = core_share(held, core)
            # The radial network has no bias, so a pair with no basis sends no message.
            basis = basis * (1 - share).unsqueeze(-1)
            charges = graph.numbers[graph.pairs].to(self.dtype)
            nuclear = zbl(lengths, charges)
            repulsion = share * nuclear
            if limits is not None:  # the work of the way that the network does not see
                rest = torch.where(held > lengths, nuclear - zbl(held, charges), 0)
                repulsion = repulsion + (1 - share) * rest
            fixed = shifts + per_atom((repulsion / 2).double(), graph)
        edges = Edges(graph.pairs, basis, self.harmonics(graph.vectors / lengths.unsqueeze(-1)))
        gain = (1 / torch.where(is_first, self.neighbours, self.neighbours.sqrt())).to(self.dtype)
        features = [(one_hot @ self.embedding.weight).unsqueeze(1)]
        for k, layer in enumerate(self.layers):
            features = exchange(features) if exchange and k else features
            features = layer(features, one_hot, edges, gain)
        learned = self.readout.mix(features)[0].flatten().double()
        energies = learned * self.scale + fixed
        if limits is None or self.radii is None:
            return energies
        bonds = (is_element * self.radii).sum(-1).to(self.dtype)[graph.pairs].sum(1)
        # Many neighbours at once can leave the data though no single one is too close.
        alone = shifts + per_atom((nuclear * tapered(lengths, cutoff) / 2).double(), graph)
        return energies + limits.crowded_share(graph, lengths, bonds) * (alone - energies)

    def withdraw_core(self, limits: Limits) -> None:
        """Before training: leave every distance that these `limits` allow to the network."""
        if self.core is not None:
            self.core = self.core.minimum(limits.reach.to(self.core))

    def fuse(self, enabled: bool = True) -> Self:
        """On a CPU, run the convolutions on generated kernels, if those can be built."""
        try:
            for module in self.modules():
                if isinstance(module, Convolution):
                    module.fuse(self.dtype if enabled and self.shifts.is_cpu else None)
        except BuildError as error:
            _say_once(f"The potential runs without its fused kernel, and more slowly: {error}")
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if f"{prefix}neighbours" in state_dict:  # a whole state, not some of the weights
            state_dict.setdefault(f"{prefix}revision", torch.tensor(1))
            if f"{prefix}radii" not in state_dict:
                self.radii = self.core = None
            else:
                core = usual_core(state_dict[f"{prefix}radii"], self.config.cutoff)
                state_dict.setdefault(f"{prefix}core", core)
                if self.radii is None:
                    self.radii = torch.empty_like(self.shifts)
                    self.core = self.shifts.new_empty(core.shape)
            if f"{prefix}limits.reach" not in state_dict:
                self.limits = None
            elif self.limits is None:
                self.limits = Limits(len(self.elements), self.config.cutoff).to(self.shifts.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        radii = state["_buffers"].setdefault("radii", None)  # older pickles lack these
        core = None if radii is None else usual_core(radii, state["config"].cutoff)
        state["_buffers"].setdefault("core", core)
        state["_modules"].setdefault("limits", None)
        super().__setstate__({"card": {}} | state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep shifts and coefficients in float64 through `.float()` and `.to(dtype)`."""
        exact = {id(b) for b in self.buffers() if b.dtype == torch.float64}
        return super()._apply(lambda t: t.to(fn(t).device) if id(t) in exact else fn(t), recurse)
