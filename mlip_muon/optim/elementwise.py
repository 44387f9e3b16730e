"""The rules for parameters that are not matrices."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import FlatRule, Options, Rule, rate

LONG = 2**17  # entries from which a CPU's sum beats its norm by more than a call costs


class AdamWRule(Rule):
    """torch's fused kernel, which takes all tensors at once and can skip on the device."""

    defaults: ClassVar[dict[str, Any]] = {
        "lr_ratio": 0.3,
        "betas": (0.9, 0.99),
        "eps": 1e-8,
        "amsgrad": False,
    }
    scheduled = (*Rule.scheduled, "betas", "eps")

    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        super().__init__(params, entries, options)
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * options["amsgrad"]
        for p, state in zip(params, self.state, strict=True):
            state["step"] = torch.zeros((), dtype=torch.float32, device=p.device)
            state.update({key: torch.zeros_like(p) for key in moments})

    def prepare(self, grads: list[Tensor | None], options: Options, calls: int) -> Tensor:
        self._options = options
        self._present = [k for k, grad in enumerate(grads) if grad is not None]
        # The fused kernel walks memory, so a gradient must lie as its parameter does.
        self._grads = [
            grad if grad.stride() == p.stride() else torch.empty_like(p).copy_(grad)
            for p, grad in zip(self.params, grads, strict=True)
            if grad is not None
        ]
        limit = LONG if self.device.type == "cpu" else float("inf")
        sums = [grad.sum() for grad in self._grads if grad.numel() >= limit]
        if short := [grad for grad in self._grads if grad.numel() < limit]:
            sums += torch._foreach_norm(short, 1)
        return torch.stack(sums).sum() if sums else self.params[0].new_zeros(())

    def apply(self, ok: Tensor) -> None:
        grads, self._grads, options = self._grads, [], self._options
        if not grads:
            return

        def column(key: str) -> list[Tensor]:
            return [self.state[k][key] for k in self._present]

        steps, lr, taken = column("step"), rate(options), ok.float()
        torch._foreach_add_(steps, taken, alpha=1.0)
        torch._fused_adamw_(
            [self.params[k] for k in self._present],
            grads,
            column("exp_avg"),
            column("exp_avg_sq"),
            column("max_exp_avg_sq") if options["amsgrad"] else [],
            steps,
            lr=lr.to(self.device, torch.float32) if isinstance(lr, Tensor) else lr,
            # OneCycleLR and CyclicLR write `momentum` into every group.
            beta1=options.get("momentum", options["betas"][0]),
            beta2=options["betas"][1],
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=options["amsgrad"],
            maximize=False,
            found_inf=1 - taken,
        )


class SGDRule(FlatRule):
    """`torch.optim.SGD`: weight decay is part of the gradient, and the first is not dampened."""

    defaults: ClassVar[dict[str, Any]] = {
        "lr_ratio": 1.0,
        "momentum": 0.9,
        "dampening": 0.0,
        "nesterov": False,
    }
    decoupled = False

    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        super().__init__(params, entries, options)
        self.dampening, self.nesterov = options["dampening"], options["nesterov"]
        self.started = self.new_state("started", torch.bool)
        self.weights, self.weight_views = self.new_flat()

    def prepare(self, grads: list[Tensor | None], options: Options, calls: int) -> Tensor:
        torch._foreach_copy_(self.weight_views, self.params)
        return super().prepare(grads, options, calls)

    def advance(self, ok: Tensor) -> None:
        grad = self.buffer + self.weight_decay * self.weights
        carried = self.momentum * self.velocity + (1 - self.dampening) * grad
        velocity = torch.where(self.started & (self.momentum != 0), carried, grad)
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        self.velocity.copy_(torch.where(ok, velocity, self.velocity))
        self.started |= ok
        self.buffer.copy_(torch.where(ok, -self.lr * direction, 0))
