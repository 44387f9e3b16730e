"""One round of message passing."""

from typing import NamedTuple

from torch import Tensor, nn

from mlip_muon.nn.convolution import Convolution
from mlip_muon.nn.edge_mlp import SILU_GAIN, EdgeMLP
from mlip_muon.nn.irreps import natural_irreps
from mlip_muon.nn.linear import ElementLinear, IrrepsLinear


class Edges(NamedTuple):
    """Both edges of a pair have one length, so the radial network runs once for the two."""

    pairs: Tensor  # [pairs, 2]
    basis: Tensor  # [pairs, radial functions]
    harmonics: Tensor  # [pairs, (l_max + 1)²]


class Interaction(nn.Module):
    """NequIP's convolution and gate (Batzner et al., arXiv 2101.03164).

    Features are one [atoms, 2l + 1, width] tensor for each degree. `elements=0` leaves out the
    self-connection.
    """

    def __init__(
        self, width: int, degrees: tuple[int, int, int], radial: list[int], elements: int
    ) -> None:
        super().__init__()
        l_in, _, l_out = degrees
        self.width = width
        inputs = [width] * (l_in + 1)
        outputs = [width * (l_out + 1)] + [width] * l_out  # scalars, then a gate for each degree
        self.linear_in = IrrepsLinear(natural_irreps(inputs), natural_irreps(inputs))
        self.convolution = Convolution(width, degrees)
        self.edge_mlp = EdgeMLP([*radial, width * len(self.convolution.paths)])
        messages = natural_irreps(self.convolution.widths_out)
        self.linear_out = IrrepsLinear(messages, natural_irreps(outputs))
        self.self_connection = ElementLinear(inputs, elements, outputs) if elements else None

    def forward(
        self, features: list[Tensor], one_hot: Tensor, edges: Edges, gain: Tensor
    ) -> list[Tensor]:
        """`gain` is a scalar that keeps the sum over neighbours at about the size of a feature."""
        sent = [x * gain for x in self.linear_in.mix(features)]
        received = self.convolution(sent, edges.harmonics, self.edge_mlp(edges.basis), edges.pairs)
        mixed = self.linear_out.mix(received)
        if self.self_connection is not None:
            for degree, kept in enumerate(self.self_connection(features, one_hot)):
                mixed[degree] = mixed[degree] + kept
        scalars, *gates = (SILU_GAIN * nn.functional.silu(mixed[0])).split(self.width, dim=-1)
        return [scalars, *(x * gate for x, gate in zip(mixed[1:], gates, strict=True))]
