"""The networks that a run chooses among."""

from typing import NamedTuple

from mlip_muon.potential.config import ModelConfig


class Network(NamedTuple):
    """The costs are those of a training step on a CPU, beside the medium network's."""

    config: ModelConfig
    # What it needs to beat the smaller ones: atoms in the data, and atoms over all epochs.
    data: float
    needs: float
    fixed_cost: float
    frame_cost: float


def _shape(layers: int, l_max: int, width: int) -> ModelConfig:
    return ModelConfig(layers=layers, l_max=l_max, width=width, radial_width=max(16, width // 2))


# For one cost, degree 3 and depth give more than width does.
SMALL = Network(_shape(2, 3, 16), 0, 0, 0.7, 0.35)
MEDIUM = Network(_shape(3, 3, 16), 0, 4e4, 1, 1)
DEEP = Network(_shape(4, 3, 16), 0, 1e5, 1.4, 1.5)
LARGE = Network(_shape(4, 3, 32), 3e3, 8e5, 1.4, 2.5)
NETWORKS = (
    SMALL,
    MEDIUM,
    DEEP,
    LARGE,
    Network(_shape(5, 3, 32), 3e3, 1.5e6, 1.8, 3.5),
    Network(_shape(5, 3, 64), 3e4, 6e6, 2, 7.5),
)
SIZES = {"small": SMALL, "medium": MEDIUM, "large": LARGE}
