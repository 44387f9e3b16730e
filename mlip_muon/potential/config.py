"""The architecture of a potential."""

from dataclasses import asdict, dataclass, fields, replace
from functools import wraps
from typing import Any

from mlip_muon.errors import check_range


def _noting_what_is_given(cls: Any) -> Any:
    """An option that was given its default value must not pass for one that was left open."""
    initialize, names = cls.__init__, [field.name for field in fields(cls)]

    @wraps(initialize)
    def noting(self: Any, *values: Any, **named: Any) -> None:
        initialize(self, *values, **named)
        vars(self)["_given"] = dict(zip(names, values, strict=False)) | named

    cls.__init__ = noting
    return cls


@_noting_what_is_given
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

    @property
    def given(self) -> dict[str, Any]:
        """The options that were named. A training run may choose the others."""
        return vars(self).get("_given", asdict(self))  # an unpickled one may have no record

    def over(self, other: "ModelConfig") -> "ModelConfig":
        """`other`, with the options that this one was given."""
        return replace(other, **self.given)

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
