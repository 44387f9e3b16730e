"""A random subspace of a model's weights, and small moves inside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class Subspace:
    """Each weight has a random slot and sign, and counts in units of its tensor's size."""

    def __init__(self, weights: Sequence[Tensor], size: int, seed: int) -> None:
        self.weights, self.size = weights, size
        self._counts, device = [weight.numel() for weight in weights], weights[0].device
        random = np.random.RandomState(seed)  # whose numbers are the same in every NumPy
        codes = torch.from_numpy(random.randint(2 * size, size=sum(self._counts), dtype=np.int64))
        units = [
            w.detach().double().square().mean().sqrt().cpu().expand(w.numel()) for w in weights
        ]
        self._slots = (codes // 2).to(device)
        self._factors = ((codes % 2 * 2 - 1) * torch.cat(units)).to(device)

    def project(self, grads: Sequence[Tensor]) -> Tensor:
        """A gradient by each weight -> [size], on the CPU."""
        scaled = torch.cat([grad.flatten() for grad in grads]).to(self._factors) * self._factors
        return scaled.new_zeros(self.size).index_add_(0, self._slots, scaled).cpu()

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[None]:
        """Inside, the model has its weights plus this `step`, [size]. Its own are never written."""
        own = [weight.data for weight in self.weights]
        changes = (step.to(self._factors)[self._slots] * self._factors).split(self._counts)
        try:
            for weight, data, change in zip(self.weights, own, changes, strict=True):
                weight.data = data + change.view(data.shape).to(data)
            yield
        finally:
            for weight, data in zip(self.weights, own, strict=True):
                weight.data = data


def free_directions(probes: Tensor, count: int, ridge: float, generator: torch.Generator) -> Tensor:
    """[count, size]: Gaussian draws of covariance ridge (PᵀP + ridge)⁻¹, for P of [probes, size].

    They are standard noise, less what the probes would notice.
    """
    values, vectors = torch.linalg.eigh(probes @ probes.T)
    root = (values.clamp(min=0) + ridge).sqrt()
    removed = 1 / (root * (root + ridge**0.5))  # (1 − √(ridge / (value + ridge))) / value
    noise = torch.randn(
        count, probes.shape[1], generator=generator, dtype=probes.dtype, device="cpu"
    )
    return noise - ((noise @ probes.T @ vectors) * removed) @ vectors.T @ probes
