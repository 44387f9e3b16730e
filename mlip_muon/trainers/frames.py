"""A trainer's frames, and a model's predictions beside their labels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlip_muon.trainers.keeping import in_mode

SAMPLE = 500  # frames. A mean error over these is good to a few percent.


class Compared(NamedTuple):
    """A batch. A label that is missing is NaN."""

    frame: Tensor  # [atoms]: the index of each atom's frame
    shift: Tensor  # [atoms]: the index of its energy shift, among all of the model's
    energy: Tensor  # [frames] in eV
    energy_label: Tensor
    forces: Tensor  # [atoms, 3] in eV/Å
    forces_label: Tensor

    @property
    def atoms(self) -> Tensor:
        """[frames]"""
        return self.frame.bincount(minlength=len(self.energy))

    @property
    def energy_error(self) -> Tensor:
        """[frames]: the label less the prediction, in eV/atom."""
        return (self.energy_label.double() - self.energy.double()) / self.atoms


class Frames(NamedTuple):
    """Read with no loader, which would draw on the random numbers of the run."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    batch_size: int
    compare: Callable[[Any, Any], Compared]  # of a model and a batch

    def sample(self) -> list[int]:
        """Indices: all of a small set, and the same ones at every call."""
        count = len(self.dataset)
        return sorted(np.random.default_rng(0).choice(count, min(count, SAMPLE), False).tolist())

    def compared(self, model: nn.Module, indices: Sequence[int]) -> Iterator[Compared]:
        for first in range(0, len(indices), self.batch_size):
            frames = [self.dataset[k] for k in indices[first : first + self.batch_size]]
            with torch.enable_grad(), in_mode(model, training=False):
                found = self.compare(model, self.collate(frames))
            yield Compared(*(x.detach().cpu() for x in found))
