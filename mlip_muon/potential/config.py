"""The architecture of a potential."""

from dataclasses import dataclass

from mlip_muon.errors import check_range


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of a potential.

    Attributes:
        cutoff: Range of one round of messages, in Å.
        layers: Rounds of message passing.
        l_max: Highest degree of the features.
        width: Channels of each degree.
        radial_basis: Number of functions of an edge's length.
        radial_width: Width of the radial network's hidden layers.
        radial_depth: Number of the radial network's hidden layers.
    """

    cutoff: float = 5.0
    layers: int = 3
    l_max: int = 2
    width: int = 32
    radial_basis: int = 8
    radial_width: int = 32
    radial_depth: int = 2

    def __post_init__(self) -> None:
        limits = {
            "cutoff": (0.5, 20),
            "layers": (1, 16),
            "l_max": (0, 6),
            "width": (1, 1024),
            "radial_basis": (1, 256),
            "radial_width": (1, 1024),
            "radial_depth": (0, 8),
        }
        for name, (low, high) in limits.items():
            check_range(f"model.{name}", getattr(self, name), low, high)
