"""Muon: momentum, orthogonalized block by block."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.buckets import SCALES
from mlip_muon.optim.matrix_rule import MatrixRule
from mlip_muon.optim.newton_schulz import iterate, schedule, working_dtype
from mlip_muon.optim.optimizer import BlockOptimizer, Params
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import Options


class MuonRule(MatrixRule):
    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        super().__init__(params, entries, options)
        self.average, self.nesterov = options["average"], options["nesterov"]
        self.dampening = options["dampening"]
        self.quintics = schedule(options["coefficients"], options["ns_steps"])
        self.working = working_dtype(options["precision"], self.dtype, self.device)
        self.scales = self.buckets.per_matrix(SCALES[options["scale"]], self.buffer)

    def advance(self, ok: Tensor) -> None:
        grad = self.usable_gradient(ok)
        present = self.buckets.has_gradient(grad)
        batches = zip(
            self.buckets.gather(self._direction(grad, ok)), present, self.scales, strict=True
        )
        changes = [
            iterate(x, self.quintics, self.working).to(self.dtype).mul_(active * scale * -self.lr)
            for x, active, scale in batches
        ]
        self.buckets.scatter(changes, self.buffer)

    def _direction(self, grad: Tensor, ok: Tensor) -> Tensor:
        """Update the momentum, and return what is to be orthogonalized. `grad` is overwritten."""
        velocity, momentum = self.velocity, self.momentum
        if self.average:
            velocity.lerp_(grad, ok * (1 - momentum))
            return grad.lerp_(velocity, momentum) if self.nesterov else velocity
        velocity.mul_(torch.where(ok, momentum, 1)).add_(grad, alpha=1 - self.dampening)
        return grad.addcmul_(velocity, momentum) if self.nesterov else velocity


class Muon(BlockOptimizer):
    """Muon on every matrix block of a model, and AdamW on the rest.

    Args:
        params: The model. Or groups, from `param_groups`, NequIP or Allegro. Or bare parameters,
            of which the 2-D ones are taken as matrices.
        lr: The learning rate. The default suits weights of size 1, as e3nn's are.
        weight_decay: Decoupled weight decay. Biases, norms and gains get none.
        momentum: The share of the past in the momentum.
        nesterov: Whether the update looks one step ahead.
        average: Momentum as a moving average, or else as a classical sum.
        dampening: The share of the gradient that a classical sum leaves out.
        ns_steps: Newton–Schulz steps.
        coefficients: "polar_express", "jordan", one (a, b, c), or one for each step.
        precision: Of the matrix products: "auto", "bfloat16", "float32" or "float64".
        scale: The factor for a block's shape: "adam", "original", "spectral", "nequip", "none".
        adam: Options for the rest: `lr` or `lr_ratio`, `weight_decay`, `betas`, `eps`, `amsgrad`.
            With `"rule": "sgd"` they take momentum SGD: `momentum`, `dampening`, `nesterov`.
        compile: Whether to compile the step, into one graph.
    """

    matrix_rule: ClassVar = ("muon", MuonRule)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.1,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        average: bool = True,
        dampening: float = 0.0,
        ns_steps: int = 5,
        coefficients: Any = "polar_express",
        precision: str | torch.dtype = "auto",
        scale: str = "adam",
        adam: Mapping[str, Any] | None = None,
        compile: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "average": average,
            "dampening": dampening,
            "ns_steps": ns_steps,
            "coefficients": coefficients,
            "precision": precision,
            "scale": scale,
        }
        super().__init__(params, options, adam or {}, compile)
