"""Lower each group's rate with the distance that its weights have travelled."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlip_muon.optim.rule import Options


class Annealing:
    """The rate of a step is `lr / (1 + anneal × travel)`, and its square is added to `travel`.

    Updates have a fixed size, so `travel` goes as the squared length of a random walk of the
    weights. A rate that is too high, or a run that is long, uses it up and so slows itself.
    """

    def __init__(self, travel: Sequence[float] = ()) -> None:
        self._travel: dict[int, Any] = dict(enumerate(travel))  # a tensor where the rate is one

    def step(self, index: int, group: Options) -> Options:
        """The options of group `index` for its next step."""
        if not group.get("anneal"):
            return group
        lr, travel = group["lr"], self._travel.get(index, 0.0)
        # In float32, the squares of a long run would vanish beside their sum.
        lr = (lr.double() if isinstance(lr, Tensor) else lr) / (1 + group["anneal"] * travel)
        self._travel[index] = travel + lr * lr
        return {**group, "lr": lr}

    def travel(self, groups: int) -> list[float]:
        return [float(self._travel.get(index, 0.0)) for index in range(groups)]
